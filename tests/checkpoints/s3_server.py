"""moto's S3 on loopback, which refuses the third part of any upload. It prints its port, and each part that it takes.

It needs a process of its own, since it draws from Python's global generator.
"""

import itertools

from moto.server import create_backend_app
from werkzeug.serving import make_server

if __name__ == "__main__":
    s3, parts = create_backend_app("s3"), itertools.count(1)

    def gate(environ, respond):
        if "partNumber=" in environ["QUERY_STRING"]:
            if next(parts) % 3 == 0:
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or -1))
                respond("403 Forbidden", [("Content-Type", "application/xml")])
                return [b"<Error><Code>AccessDenied</Code><Message>quota exceeded</Message></Error>"]
            print("part", flush=True)
        return s3(environ, respond)

    server = make_server("127.0.0.1", 0, gate)
    print(server.port, flush=True)
    server.serve_forever()
