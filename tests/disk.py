"""A disk that can lose its power, be slow or be full, under a real server.

`python -m tests.disk FOLDER ...` is the `replaysvc` command, with each sync noted in FOLDER.
"""

import errno
import json
import os
import shutil
import stat
import sys
import time
from pathlib import Path


class Disk:
    def __init__(self, server):
        self._server, self._folder = server, server.data.with_name("disk")
        self._folder.mkdir()
        server.command = [sys.executable, "-m", "tests.disk", self._folder]

    def set(self, fault, is_on=True):
        """The journal's syncs hang if "stuck", fail if "full", and do nothing if "lying".

        Saves hang if "slow to save", and syncs of folders fail if "no folder syncs".
        """
        if is_on:
            (self._folder / fault).touch()
        else:
            (self._folder / fault).unlink()

    def cut_power(self):
        """Kills the server. Only the names and the bytes that it had synced are left."""
        self._server.kill()
        notes = [json.loads(line) for line in (self._folder / "syncs").read_text().splitlines()]
        synced = dict(notes)

        def undo(folder):
            for path in folder.iterdir():
                inode = path.stat().st_ino
                if [path.name, inode] not in synced.get(f"folder {folder.stat().st_ino}", []):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                elif path.is_dir():
                    undo(path)
                else:
                    os.truncate(path, min(synced.get(f"file {inode}", 0), path.stat().st_size))

        data = self._server.data
        assert [data.name, data.stat().st_ino] in synced[f"folder {data.parent.stat().st_ino}"]
        undo(data)


def _noting(sync, folder, has_faults):
    def noted(descriptor):
        while has_faults and (folder / "stuck").exists():
            time.sleep(0.01)
        if has_faults and (folder / "full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if has_faults and (folder / "lying").exists():
            return
        is_manifest = os.readlink(f"/proc/self/fd/{descriptor}").endswith("manifest.json")
        while is_manifest and (folder / "slow to save").exists():
            time.sleep(0.01)
        info = os.fstat(descriptor)
        if stat.S_ISDIR(info.st_mode) and (folder / "no folder syncs").exists():
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        note = f"file {info.st_ino}", info.st_size
        if stat.S_ISDIR(info.st_mode):
            note = f"folder {info.st_ino}", [[x.name, x.inode()] for x in os.scandir(descriptor)]
        sync(descriptor)
        with (folder / "syncs").open("a") as notes:
            print(json.dumps(note), file=notes)

    return noted


if __name__ == "__main__":
    import runpy

    own_folder = Path(sys.argv.pop(1))
    os.fsync = _noting(os.fsync, own_folder, has_faults=False)
    os.fdatasync = _noting(os.fdatasync, own_folder, has_faults=True)
    runpy.run_module("replaysvc", run_name="__main__")
