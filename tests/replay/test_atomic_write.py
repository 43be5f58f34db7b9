import os
import subprocess
import sys
import threading

import pytest

from gpuhal.host.files import write_atomically


def python(code, *words, **options):
    code = f"import sys; from gpuhal.host.files import write_atomically; {code}"
    return subprocess.run([sys.executable, "-c", code, *words], timeout=120, **options)


def test_a_reader_keeps_the_old_text_and_the_link_and_mode_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o660)
    link.symlink_to("target")
    with target.open() as reader:
        write_atomically(link, "néw")
        assert reader.read() == "old"
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == ("néw".encode(), 0o660)
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    write_atomically(tmp_path / "new", "")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_write_that_fails_halfway_loses_nothing(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"
    done = python(f"{limit}; write_atomically(sys.argv[1], 'x' * 99)", target, capture_output=True)
    assert f"File too large: '{target}'" in done.stderr.decode()
    assert (os.listdir(tmp_path), target.read_text()) == (["target"], "old")


@pytest.mark.parametrize("name", ["absent/file", "absent/", "."])
def test_an_error_names_the_path(tmp_path, name):
    with pytest.raises(OSError) as caught:
        write_atomically(f"{tmp_path}/{name}", "text")
    assert (caught.value.filename, os.listdir(tmp_path)) == (f"{tmp_path}/{name}", [])


def test_standard_output_keeps_its_place_in_a_file(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"a")
        python("write_atomically('/dev/stdout', 'b')", stdout=log, check=True)
        log.write(b"c")
    assert (tmp_path / "log").read_text() == "abc"


def test_a_pipe_is_written_to(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=write_atomically, args=(pipe, "text"), daemon=True).start()
    assert pipe.read_text() == "text"
    assert pipe.is_fifo()
