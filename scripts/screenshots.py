"""Takes the pictures in docs/images from the real screen. Run as root: python -m scripts.screenshots

Three test hosts train the built-in model on their CPUs. Their GPU readings come from the tests' stand-in library.
"""

import asyncio
import html
import os
import re
from pathlib import Path

from rankdeck.runner.config import load_config
from tests.lab import Lab
from tests.tui.driving import opened

IMAGES = Path(__file__).parents[1] / "docs/images"
SIZE = (128, 30)
GPUS = {"desktop": "desktop", "laptop": "laptop", "attic": "desktop"}
COMMAND = "-m rankdeck.runner.train --model simple_cnn --dataset synthetic_image --width 16 --max-steps 3000"
BRAILLE = re.compile(r'(<text [^>]*?x=")([\d.]+)("[^>]*?) textLength="([\d.]+)"([^>]*>)([^<]*[⠀-⣿][^<]*)</text>')
FIREWALL = """table inet filter { chain input { type filter hook input priority 0; policy drop;
ct state established accept; iif lo accept; tcp dport { 22, 29500 } accept; }; }"""


def dot_by_dot(run):
    """Braille comes from a font of another width, so each sign is put in its own cell."""
    before, x, between, length, after, text = run.groups()
    step = float(length) / len(text := html.unescape(text))
    placed = [(float(x) + step * at, sign) for at, sign in enumerate(text) if not sign.isspace()]
    return "".join(f"{before}{left:.1f}{between}{after}{html.escape(sign)}</text>" for left, sign in placed)


def save(screen, name):
    # The picture must not fetch a font.
    picture = re.sub(r"@font-face \{.*?\}", "", screen.app.export_screenshot(title="rankdeck"), flags=re.DOTALL)
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    picture = picture.replace("Fira Code", '"DejaVu Sans Mono", Menlo, Consolas')
    picture = BRAILLE.sub(dot_by_dot, picture)
    (IMAGES / f"{name}.svg").write_text(picture, encoding="utf-8")


async def tour(lab, config):
    async with opened(config, size=SIZE) as screen:
        await screen.shows("running", "loss ", " left", "✓ linked", timeout=300)
        # The plots show the last minute.
        await asyncio.sleep(55)
        save(screen, "screen")
        for keys, name in ((["v"], "run"), (["escape", "j", "enter"], "node")):
            await screen.press(*keys)
            await asyncio.sleep(2)
            save(screen, name)
        await screen.press("escape", "K", "y")
        await screen.shows("stopped")
        sweep = ("--spread", "--sweep", "lr=1e-2,3e-3,1e-3,3e-4", "--", "--max-steps", "200", "--eval-every", "20")
        await asyncio.to_thread(lab.rankdeck, "run", *sweep, check=True, timeout=300)
        await screen.press("h", "C")
        await screen.shows("Best first", "━━")
        await screen.until(lambda: not screen.app._notifications)
        save(screen, "compare")
        await screen.press("escape", "escape")
        lab["n3"].firewall(FIREWALL)
        await screen.press("n")
        await screen.shows("filtered", "nft ")
        await screen.lacks("Testing the links")
        save(screen, "network")


def main():
    for name in ("LC_ALL", "LC_CTYPE", "NO_COLOR"):
        os.environ.pop(name, None)
    os.environ.update(LANG="en_US.UTF-8", TEXTUAL_THEME="rankdeck-dark")
    IMAGES.mkdir(exist_ok=True)
    with Lab(len(GPUS)) as lab:
        text = f'name = "home-lab"\n[defaults]\npython = "{lab.python}"\n[jobs.train]\ncommand = "{COMMAND}"\n'
        for host, (name, profile) in zip(lab.hosts, GPUS.items(), strict=True):
            host.gpus(profile)
            text += f'[nodes.{name}]\nhost = "{host.name}"\n'
        path = lab.project({"cluster.toml": text}) / "cluster.toml"
        lab.rankdeck("run", "--detach", check=True)
        with lab.as_operator():
            asyncio.run(tour(lab, load_config(path)))


if __name__ == "__main__":
    main()
