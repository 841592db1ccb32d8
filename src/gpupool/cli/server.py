"""`gpupool server`: its flags, which `gpupool up` takes too."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DRAIN_SECONDS = 300


def _or_from_dotenv(context: typer.Context, option: typer.CallbackParam, value: str | None) -> object:
    """Flags are parsed before `.env` is loaded, and a URL that was overlooked would start an empty pool."""
    from gpupool.config.sources import read_dotenv

    written = None if value else read_dotenv().get(str(option.envvar))
    return option.process_value(context, written) if written else value


Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
PublicUrl = Annotated[str | None, typer.Option(help="The URL by which other machines reach this server.")]
Tls = Annotated[
    Literal["auto"] | None,
    typer.Option(help="Serve HTTPS with a self-signed certificate, which invites pin."),
]
TlsCert = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate chain.")]
TlsKey = Annotated[Path | None, typer.Option(help="The private key of --tls-cert.")]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        envvar="GPUPOOL_DATABASE_URL",
        callback=_or_from_dotenv,
        help="postgresql://USER:PASSWORD@HOST/NAME. Default: an SQLite file in the data folder.",
    ),
]
NatsUrl = Annotated[
    str | None,
    typer.Option(
        envvar="GPUPOOL_NATS_URL",
        callback=_or_from_dotenv,
        help="nats://HOST:4222, by which the servers on one PostgreSQL database act as one.",
    ),
]
RetentionDays = Annotated[
    int | None,
    typer.Option(
        min=1, max=36500, help="Delete finished jobs and files after this many days. Default: never."
    ),
]
DrainSeconds = Annotated[
    int, typer.Option(min=0, max=86400, help="How long running answers get to finish after SIGTERM.")
]
LogFormat = Annotated[
    Literal["text", "json"] | None,
    typer.Option(
        envvar="GPUPOOL_LOG_FORMAT",
        callback=_or_from_dotenv,
        case_sensitive=False,
        help="Of stderr. JSON follows each request.",
    ),
]
StateFolder = Annotated[
    Path | None, typer.Option("--data-dir", help="Where state is kept. Default: the platform's data folder.")
]


def server(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    public_url: PublicUrl = None,
    tls: Tls = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    database_url: DatabaseUrl = None,
    nats_url: NatsUrl = None,
    retention_days: RetentionDays = None,
    drain_seconds: DrainSeconds = DRAIN_SECONDS,
    log_format: LogFormat = None,
    data_dir: StateFolder = None,
) -> None:
    """Run a server with no worker of its own. Machines join it by `gpupool invite`."""
    from gpupool.cli.hosting import Hosting, run_server, tls_choice
    from gpupool.config.datadir import DataDir

    hosting = Hosting(
        host, port, public_url, tls_choice(tls, tls_cert, tls_key), database_url, retention_days, nats_url
    )
    run_server(hosting, DataDir(data_dir), drain_seconds, log_format or "text")
