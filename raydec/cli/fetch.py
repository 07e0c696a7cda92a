"""`raydec fetch`: downloads and checks weights before a server needs them."""

from typing import Annotated, Any

import typer

from raydec.cli.options import MODEL_HELP, ConfigOption, merge_settings, with_setting_flags
from raydec.cli.progress import print_status
from raydec.core.settings import ServeSettings


@with_setting_flags(ServeSettings)
def fetch(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    config: ConfigOption = None,
    shards: Annotated[
        bool,
        typer.Option(
            "--shards",
            help="Also write each rank's packed weights beside the model's, from which it then starts in one "
            "sequential read. For GPUs, this needs one of their kind.",
        ),
    ] = False,
    **flags: Any,
) -> None:
    """Download and check the model and drafters that `raydec serve` would load with these settings."""
    settings = merge_settings(ServeSettings, config, flags | {"model": model})
    from raydec.engine.startup.checkpoints import check_weights
    from raydec.engine.startup.resolve import resolve_config

    resolved, _ = resolve_config(settings, replicas_here=0)
    for each in (resolved.target, *resolved.model_drafters.values()):
        print_status(f"Fetching {each.source.name}")
        check_weights(each, resolved.target)
        files = each.source.weight_files()
        gigabytes = sum(file.stat().st_size for file in files) / 1e9
        print(f"{each.source.name}: {gigabytes:.2f} GB in {files[0].parent}")
    if shards:
        from raydec.engine.startup.packing import write_shards

        print_status(f"Packing {resolved.target.source.name}")
        for path in write_shards(resolved):
            print(f"{path}: {path.stat().st_size / 1e9:.2f} GB", flush=True)
