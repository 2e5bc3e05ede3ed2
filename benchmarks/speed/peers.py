"""The peers have an environment of their own. It sees ours, so both sides have one torch and one simulator."""

import subprocess
import sys
import sysconfig
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers"
PEERS = {
    "sb3": ["stable-baselines3==2.9.2"],
    "sheep": ["sheeprl==0.8.4"],
    "sbx": ["sbx-rl==0.28.0"],
    "rsl": ["rsl-rl-lib==6.1.0"],
    "rejax": ["rejax==0.1.3 gymnax==0.0.9"],
    "d3": [
        "--no-deps d3rlpy==2.8.1",
        "gym structlog colorama dataclasses-json scikit-learn",
    ],  # it pins an old Gymnasium
    "contrib": ["sb3-contrib==2.9.2"],
    "popgym": ["popgym"],
    "minatar": ["minatar==1.0.15"],
}
"""Each has the arguments of one or more calls of `pip install`."""


def peer_python(*peers: str, folder: Path = FOLDER) -> str:
    """Install these peers unless they are there already, and return the environment's Python."""
    python = folder.resolve() / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "voltrl.pth").write_text(sysconfig.get_path("purelib"))
    for peer in peers:
        stamp, wanted = folder / f"installed-{peer}", " ".join(PEERS[peer])
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {wanted} in {folder}, once.", file=sys.stderr)
            for words in PEERS[peer]:
                subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *words.split()], check=True)
            stamp.write_text(wanted)
    return str(python)
