"""`gpupool usage`."""

from typing import Annotated, get_args

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import print_json, print_table
from gpupool.cli.options import ApiKey, AsJson, DataFolder
from gpupool.cli.times import moment
from gpupool.errors import GpupoolError


def usage(
    by: Annotated[str, typer.Option(help="Any of key, user, model and lender, with commas.")] = "key,model",
    since: Annotated[str | None, typer.Option(help="Such as 7d, 12h or 2031-05-17.")] = None,
    until: Annotated[str | None, typer.Option(help="Written like --since.")] = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Show requests and tokens, by key, user, model or lender."""
    from gpupool.protocol.keys import Dimension

    asked = {name.strip() for name in by.split(",")}
    known: tuple[Dimension, ...] = get_args(Dimension)
    if not asked <= set(known):
        raise GpupoolError(f"--by is {by!r:.80}: give any of {', '.join(known)}, with commas between")
    start, end = moment(since, "--since", ahead=False), moment(until, "--until", ahead=False)
    with connect(api_key, data_dir) as client:
        rows = client.usage([name for name in known if name in asked], since=start, until=end)
    if as_json:
        print_json(rows)
    elif not rows:
        print("Nothing was used in that time." if start or end else "Nothing has been used yet.")
    else:
        print_table(
            {
                "key": row.key_name or row.key_id,
                "user": row.user,
                "model": row.model,
                "lender": row.worker_name or row.worker_id,
                "requests": row.requests,
                "prompt": row.prompt_tokens,
                "completion": row.completion_tokens,
                "total tokens": row.total_tokens,
            }
            for row in rows
        )
