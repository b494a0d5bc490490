import shutil

import pytest

from tests.support.desk import Desk
from tests.support.sshd import has_openssh


@pytest.fixture
def desk(hosts, tmp_path_factory):
    if not (has_openssh() and shutil.which("rsync")):
        pytest.skip("--run_on is tested with OpenSSH's server and client, and rsync")
    desk = Desk(hosts, tmp_path_factory.mktemp("desk"))
    desk.serve()
    return desk
