"""Lets tests start a local Ray that reaches for nothing but loopback."""

from pathlib import Path


def quiet_ray_environment(tmp_path):
    """Environment variables that switch off Ray's probes. Set them before importing Ray.

    At start-up Ray asks cloud metadata addresses, even with usage statistics off, unless it finds
    ``~/ray_bootstrap_config.yaml``; and it looks for its own address by way of a public DNS server,
    unless clusters of several hosts are disabled.
    """
    home = Path(tmp_path) / "ray-home"
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # At Ray's usual low priority, its workers would starve beside other tests.
        "RAY_worker_niceness": "0",
    }
