"""`python -m rankdeck.runner.train`, alone or under torchrun."""

import sys
import warnings

from .errors import TrainError, require
from .events import Stop, report_error
from .options import parse


def main() -> int:
    stop = Stop()
    stop.listen()
    try:
        options = parse(sys.argv[1:])
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        require("torch", "Training")
        # Imported late, so that --help and bad flags answer at once.
        from .run import run

        run(options, stop)
    except TrainError as error:
        report_error(str(error))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
