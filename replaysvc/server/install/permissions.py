"""Whether another user could replace a file that we are about to run."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from pathlib import Path

# The tags of an ACL's entries for a named user and a named group.
_ACL_USER, _ACL_GROUP = 0x02, 0x08


def writable_by_others(*paths: Path) -> str | None:
    """Says which path, or folder above one, another user can write to. Root is trusted."""
    resolved = {Path(os.path.realpath(path)) for path in paths}
    for path in sorted(resolved.union(*(each.parents for each in resolved))):
        try:
            status = path.stat()
        except OSError:
            continue  # what cannot be reached cannot be run
        if status.st_uid not in (0, os.geteuid()) and not _may_be_roots(path, status.st_uid):
            return f"{path} belongs to user {status.st_uid}"
        # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
        if status.st_mode & stat.S_ISVTX and path not in resolved:
            continue
        if status.st_mode & stat.S_IWOTH:
            return f"anyone can write to {path}"
        if status.st_mode & stat.S_IWGRP:  # with an ACL, the most that its entries may allow
            if writer := _writer_in_acl(path):
                return f"an ACL lets {writer} write to {path}"
            if not _is_private_group(status.st_gid):
                return f"group {status.st_gid} can write to {path}"
    return None


def _may_be_roots(path: Path, owner: int) -> bool:
    """In a user namespace, the machine's root and its other users all show as the owner of "/".

    That owner is trusted, except below a folder such as /tmp, where anyone can make a path.
    """
    is_below_shared = any(folder.stat().st_mode & stat.S_IWOTH for folder in path.parents)
    return owner == os.stat("/").st_uid and not is_below_shared


def _writer_in_acl(path: Path) -> str | None:
    with contextlib.suppress(OSError):  # it has none
        entries = os.getxattr(path, "system.posix_acl_access")[4:]  # after the format's version
        for tag, allowed, who in struct.iter_unpack("<HHI", entries):
            if allowed & os.W_OK and tag == _ACL_USER and who not in (0, os.geteuid()):
                return f"user {who}"
            if allowed & os.W_OK and tag == _ACL_GROUP and not _is_private_group(who):
                return f"group {who}"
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
