"""Text files are replaced whole or not at all, without torch."""

import os
import subprocess
import sys

import pytest

from stepwell import storage
from tests.models import Boom


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_failed_write_leaves_the_old_text(scheme, tmp_path):
    def fail(file):
        file.write("half")
        raise Boom

    path = f"{scheme}{tmp_path}/new/notes.txt"
    storage.write_text(path, lambda file: file.write("café\n"))
    with pytest.raises(Boom):
        storage.write_text(path, fail)
    assert storage.read_text(path) == "café\n"
    assert storage.files_in(os.path.dirname(path)) == [path]


def test_writing_does_not_import_torch():
    script = "import sys; from stepwell import storage; storage.write_text('a', print); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "False"
