"""Make story.png and console.png from the demo's own pages and records. It needs `chromium` on the PATH.

uv run --with pillow python docs/images/story.py
"""

import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urljoin

from jinja2 import Template
from PIL import Image
from playwright.sync_api import sync_playwright

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-m", "sluiceway"]
LOOP = """
    SELECT rule, count(*) FILTER (kind = 'mcp') AS rounds, sum(cost_usd) AS cost,
        list(cost_usd ORDER BY started_at) FILTER (kind = 'llm') AS costs
    FROM calls JOIN (SELECT DISTINCT run_id, rule FROM audit WHERE rule = 'budget.run') USING (run_id)
    GROUP BY rule"""
# It leaves out what the agents say between their actions, and puts the captions where the links were.
TRIM = """captions => {
    const entries = [...document.querySelectorAll(".transcript > ol > li")];
    const kept = entries.filter(each => each.matches(".request, .handoff, .tool, .held"));
    for (const [place, entry] of kept.entries()) {
        const details = ".to-hop, .pill, h4, .handoff .text, .held :is(.pairs, .soft), .exchange > .pairs";
        entry.querySelectorAll(details).forEach(each => each.remove());
        if (captions[place]) entry.querySelector("h3").insertAdjacentHTML("beforeend", captions[place]);
    }
    return kept.map(each => each.outerHTML).join("");
}"""
CAPTIONS = {0: (2, "The name is masked"), 4: (3, "The send is held"), 5: (4, "A person approves")}


def records(folder):
    def query(*arguments):
        config = f"--config={folder}/sluiceway.yaml"
        return json.loads(subprocess.check_output([*COMMAND, *arguments, config, "--json"]))

    return {
        "looped": query("sql", LOOP)[0],
        "cap": float(re.search(r"run: ([\d.]+)", Path(folder, "policies/acme.yaml").read_text())[1]),
        "bill": query("costs", "--by", "tenant"),
        "score": query("eval", "routes", "--version", "model"),
    }


def draw(link, found):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=2, color_scheme="light", bypass_csp=True)
        page.goto(link)
        captions = {
            at: f'<span class="caption"><i>{n}</i>{words}</span>' for at, (n, words) in CAPTIONS.items()
        }
        entries = page.evaluate(TRIM, {str(at): caption for at, caption in captions.items()})
        html = Template((HERE / "story.html").read_text(), autoescape=True).render(found, entries=entries)
        page.evaluate("html => document.body.innerHTML = html", html)
        save("story.png", page.locator("#story").screenshot())

        page.set_viewport_size({"width": 1280, "height": 1130})
        page.goto(urljoin(link, "/console/runs"))
        page.get_by_role("link", name="请把发票发到").first.click()
        page.get_by_role("heading", name="Timeline").wait_for()
        save("console.png", page.screenshot())


def save(name, png):
    """A palette makes it a third of the size."""
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(
        HERE / name, optimize=True
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*COMMAND, "demo", "--dir", folder, "--port", "0"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as demo:
            try:
                link = next(line.strip() for line in demo.stdout if "/console/login" in line)
                draw(link, records(folder))
            finally:
                demo.terminate()


if __name__ == "__main__":
    main()
