"""`python -m decentsgd.meet HOST:PORT`: the meeting point, where ranks without a launcher find each other."""

import asyncio
import sys
import time

from decentsgd.comm.elastic import point
from decentsgd.comm.elastic.access import SECRET, Address, parse_address, read_secret
from decentsgd.comm.elastic.messages import Row
from decentsgd.commands import BAD_INPUT, DONE, FAILED, INTERRUPTED, Parser, print_error
from decentsgd.errors import InputError, PeerTimeout

_LIST_TIMEOUT_S = 5.0


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="python -m decentsgd.meet",
        description="Be the meeting point of a job whose machines come and go. It holds no training state, "
        f"and may be restarted at any time. Unless HOST is a loopback address, {SECRET} must be set.",
    )
    parser.add_argument("address", metavar="HOST:PORT", help="where to listen; port 0 takes a free one")
    parser.add_argument(
        "--list", action="store_true", help="show the ranks of the meeting point there, and exit"
    )
    try:
        options = parser.parse_args(argv)
        secret = read_secret(address := parse_address(options.address, "the address"))
        if options.list:
            print(_table(asyncio.run(point.ask(address, secret, _LIST_TIMEOUT_S))))
        else:
            asyncio.run(point.serve(address, secret, _announce, _log))
    except (InputError, PeerTimeout) as error:
        print_error(str(error))
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    return DONE


def _announce(address: Address) -> None:
    print(f"meeting point at {address}", flush=True)


def _log(text: str) -> None:
    print(time.strftime("%H:%M:%S"), _printable(text), file=sys.stderr, flush=True)


def _table(rows: list[Row]) -> str:
    lines = [
        f"{'-' if rank is None else rank:>4}  {state:<8}  {steps:>9}  {f'{silent:.1f} s ago':>12}  {address}"
        for rank, state, steps, silent, address in rows
    ]
    header = f"rank  {'state':<8}  {'step':>9}  {'last heard':>12}  address"
    return "\n".join([header, *map(_printable, lines)]) if lines else "no rank is here"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
