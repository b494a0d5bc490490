"""Starts TensorBoard for this Unix user only, because its samples can show the training data.

With --host or --bind_all it is TensorBoard as usual, which anyone who can reach it can read.
"""

import os
import socket

from absl import app
from tensorboard import default, main_lib, program

from common.base import access, console


class OwnersServer(program.WerkzeugServer):
    def verify_request(self, request: socket.socket, client: tuple[str, int]) -> bool:
        if self._flags.host or self._flags.bind_all:
            return True
        return access.peer_user(request.getsockname()[:2], client[:2]) == os.geteuid()


def main() -> None:
    main_lib.global_init()
    server = program.with_port_scanning(OwnersServer)
    if not access.can_identify_users():
        console.warn("this system cannot tell who connects, so its other users can open this page.")
        server = program.create_port_scanning_werkzeug_server
    tensorboard = program.TensorBoard(default.get_plugins(), server_class=server)
    # TensorBoard's fast data server would open a second port, with no such check.
    app.run(
        tensorboard.main, flags_parser=lambda argv: tensorboard.configure(argv, load_fast="false")
    )


if __name__ == "__main__":
    main()
