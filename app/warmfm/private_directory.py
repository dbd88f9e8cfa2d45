"""Creates directories at paths that another user could have created first, such as under /tmp."""

import os
import pwd
import stat
from pathlib import Path

from warmfm.errors import Unavailable


def ensure_private_directory(path: Path, owner: pwd.struct_passwd | None = None) -> None:
    """Create `path` if it is missing. Only root can name an `owner` other than itself."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    stat_result = path.lstat()
    allowed_uids = {os.geteuid(), owner.pw_uid} if owner else {os.geteuid()}
    if stat_result.st_uid not in allowed_uids or not stat.S_ISDIR(stat_result.st_mode):
        raise Unavailable(f"{path} belongs to another user. Remove it, and start again.")
    if owner:
        os.chown(path, owner.pw_uid, owner.pw_gid, follow_symlinks=False)
