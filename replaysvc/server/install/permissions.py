"""Whether another user could replace a file that we are about to run."""

from __future__ import annotations

import os
import stat
from pathlib import Path


def writable_by_others(*paths: Path) -> str | None:
    """Says which of the paths, or of the folders above them, is; None if none. Root is trusted."""
    resolved = {Path(os.path.realpath(path)) for path in paths}
    for path in sorted(resolved.union(*(each.parents for each in resolved))):
        try:
            status = path.stat()
        except OSError:
            continue  # what cannot be reached cannot be run
        if status.st_uid not in (0, os.geteuid()):
            return f"{path} belongs to user {status.st_uid}"
        # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
        if status.st_mode & stat.S_ISVTX and path not in resolved:
            continue
        if status.st_mode & stat.S_IWOTH:
            return f"anyone can write to {path}"
        if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid):
            return f"group {status.st_gid} can write to {path}"
    return None


def _is_private_group(group_id: int) -> bool:
    """Ubuntu and Fedora give each user a group of their own, and make new files writable by it."""
    import grp  # absent on Windows, where the command line imports this file too
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
