"""The tools of quickstart-agent.yaml: a made-up cafe's records. A model can know a figure only by looking it up."""

import zlib


def price(item: str) -> int:
    """Its price.

    Args:
        item: Its name.
    """
    return _figure("price", item)


def stock(item: str) -> int:
    """Its stock.

    Args:
        item: Its name.
    """
    return _figure("stock", item)


def time(item: str) -> int:
    """Its time.

    Args:
        item: Its name.
    """
    return _figure("time", item)


def _figure(record: str, item: str) -> int:
    return 10 + zlib.crc32(f"{record} {item}".encode()) % 90
