"""The short way back into a stream of Hugging Face's `datasets`.

Such a stream's own state leaves out its shuffle buffers and the random generators. So a copy of the stream is read,
which gives the same examples and has those in its state. With each batch comes a bookmark: the state before that batch,
and its checksum. On a resume each worker starts at its last bookmark, and checks that it gets that batch again.

`dataset`, `shuffle` and `stages` need `datasets`, and are imported only once a run has such a stream.
"""
