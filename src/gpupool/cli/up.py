"""`gpupool up`: its flags."""

from gpupool.cli.server import (
    DRAIN_SECONDS,
    DatabaseUrl,
    DrainSeconds,
    Host,
    LogFormat,
    Port,
    PublicUrl,
    RetentionDays,
    StateFolder,
    Tls,
    TlsCert,
    TlsKey,
)
from gpupool.cli.worker import ConfigFile, ModelId


def up(
    model: ModelId = None,
    config: ConfigFile = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    public_url: PublicUrl = None,
    tls: Tls = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    database_url: DatabaseUrl = None,
    retention_days: RetentionDays = None,
    drain_seconds: DrainSeconds = DRAIN_SECONDS,
    log_format: LogFormat = None,
    data_dir: StateFolder = None,
) -> None:
    """Run a server and one worker on this machine, and print how to call them."""
    from gpupool.cli.hosting import Hosting, tls_choice
    from gpupool.cli.local_pool import run_local_pool
    from gpupool.config import load_config
    from gpupool.config.datadir import DataDir

    hosting = Hosting(
        host, port, public_url, tls_choice(tls, tls_cert, tls_key), database_url, retention_days
    )
    run_local_pool(load_config(config, model=model), hosting, DataDir(data_dir), drain_seconds, log_format)
