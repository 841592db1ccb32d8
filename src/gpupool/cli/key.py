"""`gpupool key`."""

from typing import Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import cell, print_json, print_table
from gpupool.cli.options import ApiKey, AsJson, DataFolder, group
from gpupool.cli.terminal import tell
from gpupool.cli.times import moment
from gpupool.errors import GpupoolError

key = group("Make, list and revoke the keys that call the pool.")


@key.command()
def create(
    label: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Who or what it is for.")] = None,
    name: Annotated[str | None, typer.Option(help="The same as NAME.")] = None,
    allow_guests: Annotated[
        bool, typer.Option("--allow-guests", help="Let guests' machines serve it, and so see its prompts.")
    ] = False,
    requests_per_minute: Annotated[int | None, typer.Option(min=1, metavar="N", help="Its rate.")] = None,
    max_concurrent: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Its live requests at one time.")
    ] = None,
    token_budget: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Tokens in all, of prompts and answers.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "--models", help="Allow only these. Repeat it, or put commas between."),
    ] = None,
    expires: Annotated[
        str | None, typer.Option("--expires", "--expires-at", help="Such as 30d, 12h or 2031-05-17T18:00.")
    ] = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Make a key, and print it. It has only the limits that are given."""
    expires_at = moment(expires, "--expires", ahead=True)
    with connect(api_key, data_dir) as client:
        made = client.create_key(
            name or label,
            allow_guests=allow_guests,
            requests_per_minute=requests_per_minute,
            max_concurrent=max_concurrent,
            token_budget=token_budget,
            models=[model.strip() for listed in models for model in listed.split(",")] if models else None,
            expires_at=expires_at,
        )
    if as_json:
        print_json(made)
        return
    print(cell(made.key), flush=True)
    tell(f"Copy it now: it is never shown again. `gpupool key revoke {made.id}` ends it.")


@key.command("list")
def list_keys(as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None) -> None:
    """Show each key's limits and the tokens that it has used."""
    with connect(api_key, data_dir) as client:
        keys = client.keys()
    if as_json:
        print_json(keys)
    elif not keys:
        print("There is only the admin key. `gpupool key create NAME` makes another.")
    else:
        print_table(
            {
                "id": each.id,
                "name": each.name,
                "status": each.status,
                "guests": each.allow_guests,
                "tokens": each.tokens_used,
                "budget": each.token_budget,
                "per minute": each.requests_per_minute,
                "at once": each.max_concurrent,
                "expires": each.expires_at,
                "models": each.models,
            }
            for each in keys
        )


@key.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="KEY", help="Its id or name, from `gpupool key list`.")],
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """End a key, for good."""
    with connect(api_key, data_dir) as client:
        keys = client.keys()
        named = [each for each in keys if each.name == which]
        found = (
            [each for each in keys if each.id == which]
            or [each for each in named if each.status == "active"]
            or named[:1]
        )
        if not found:  # What was typed may be a secret, so it is not repeated.
            raise GpupoolError("No key has that id or name: `gpupool key list` shows them")
        if found[1:]:
            ids = ", ".join(each.id for each in found)
            raise GpupoolError(f"{len(found)} keys have that name: give one of their ids, {ids}")
        revoked = client.revoke_key(found[0].id)
    if as_json:
        print_json(revoked)
    else:
        print(cell(f"Revoked {revoked.id} ({cell(revoked.name)})."))
