"""A worker that a job starts on its own machine. It reads its assignment from stdin, and dies when that closes."""

import atexit
import gc
import json
import os
import sys
import threading


def _die_with_the_job() -> None:
    # Unbuffered: a daemon thread that holds stdin's lock would abort the interpreter's shutdown.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    atexit.register(gc.freeze)  # the job waits for this process, which need not collect garbage as it ends
    assignment = json.loads(sys.stdin.readline())
    threading.Thread(target=_die_with_the_job, daemon=True).start()

    from dropout_decay.base.errors import InputError
    from dropout_decay.base.signals import leaving_on_sigterm
    from dropout_decay.search.cluster.worker import Assignment, work

    try:
        with leaving_on_sigterm():
            work(Assignment(**assignment))
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
