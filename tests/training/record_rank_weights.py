"""`record_rank_weights.py PREFIX ARGUMENT...`: run the ftu command and save each rank's weights."""

import hashlib
import os
import sys
from pathlib import Path

from ftu.cli import app
from ftu.training import fold


def main(digest_file, train_network=fold.train_network):
    def train_and_record_weights(state, *args):
        train_network(state, *args)
        weights = b"".join(
            parameter.detach().numpy().tobytes() for parameter in state.network.parameters()
        )
        with digest_file.open("a") as file:
            print(hashlib.sha256(weights).hexdigest(), file=file)

    fold.train_network = train_and_record_weights
    app.main()


if __name__ == "__main__":
    main(Path(sys.argv.pop(1) + os.environ["RANK"]))
