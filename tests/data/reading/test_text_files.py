import io

import pytest

from titanlite.data.reading.text_files import TextFile, next_text
from titanlite.errors import JobError


def test_utf16_after_the_first_lines_of_a_document_is_refused_with_its_line():
    content = b"one\ntwo\n" + "three\n".encode("utf-16-le")
    with pytest.raises(JobError, match=r"notes\.txt, line 3: this is not UTF-8"):
        next_text(TextFile(io.BytesIO(content), "notes.txt", None), "document")
