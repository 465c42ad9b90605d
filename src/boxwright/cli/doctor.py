from typer import Exit

from boxwright.cli.options import Device


def doctor(device: Device = None) -> None:
    """Check and time Boxwright on this machine. Exits with 1 on a failure.

    Paste what it prints into a bug report.
    """
    from boxwright.doctor import examine

    failed = []
    for name, outcome in examine(device):
        print(f"{name:25}{'FAILED: ' if outcome.failed else ''}{outcome.text}", flush=True)
        if outcome.failed:
            failed.append(name)
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nEverything passed.")
    raise Exit(1 if failed else 0)
