"""The HTML report: escaping, and its behavior in a browser."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import circlet
from tests.diff.support import (
    DIGIT_INPUT,
    FLOAT_MODEL,
    INT8_MODEL,
    narrow_output_range,
    run_cli,
    transform_tensors,
)

MARKUP_NAME = "</title></td><script>document.title='x'</script>\"'{{7*7}}\x1b[2J"
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def evaluate_in_browser(report, function_body, directory):
    """Load the report in Chromium, and return the JSON value of the JavaScript `function_body`."""
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    script = f"<script>document.body.textContent = JSON.stringify((() => {{ {function_body} }})());</script>"
    page_path = directory / "page.html"
    page_path.write_text(report.to_html().replace("</body>", script), "utf-8")
    command = [browser, *CHROMIUM_FLAGS, f"--user-data-dir={directory / 'user'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    result = subprocess.run([*command, "--dump-dom", page_path.as_uri()], capture_output=True, timeout=120)
    return json.loads(result.stdout.decode().partition("<body>")[2].partition("</body>")[0])


def rename_tensors(prefix):
    return transform_tensors(FLOAT_MODEL, lambda index, tensor: replace(tensor, name=f"{prefix}{index}"))


def test_tensor_names_are_escaped_and_page_is_self_contained(tmp_path):
    model_path, page_path = tmp_path / "model.tflite", tmp_path / "page.html"
    model_path.write_bytes(rename_tensors(f"\x1b{MARKUP_NAME}"))
    result = run_cli(
        "diff", model_path, DIGIT_INPUT, "--against", INT8_MODEL, "--all", "--html", page_path, exit_code=1
    )
    assert "\x1b" not in result.output
    page = ParsedPage(page_path.read_text("utf-8"))
    assert MARKUP_NAME in page.text and page.tags.count("script") == 1
    assert all(link.startswith("#") for link in page.links)


def test_long_tensor_name_is_clipped_on_left(tmp_path):
    prefix = "model/block/" * 20
    report = circlet.diff(rename_tensors(prefix), DIGIT_INPUT, against=INT8_MODEL)
    function_body = """
        return ["#tensor-1 td:last-child .name", ".card .name"].map((selector) => {
            const element = document.querySelector(selector);
            const box = element.getBoundingClientRect(), text = element.firstChild.getBoundingClientRect();
            return [element.textContent, text.left < box.left, text.right <= box.right + 1];
        });
    """
    table_cell, card = evaluate_in_browser(report, function_body, tmp_path)
    assert table_cell == [f"{prefix}1", True, True]
    assert card == [report.blamed[0].name, True, True]


def test_clicking_column_header_sorts_table(tmp_path):
    report = circlet.diff(FLOAT_MODEL, DIGIT_INPUT, against=narrow_output_range(INT8_MODEL, 0))
    function_body = """
        const selectAll = (selector) => [...document.querySelectorAll(selector)];
        const header = selectAll("#layers button").find((button) => button.textContent == "own SQNR");
        const sortRows = () => { header.click(); return selectAll("#layers tbody tr").map((row) => row.id); };
        return [sortRows(), sortRows()];
    """
    ascending_ids, descending_ids = evaluate_in_browser(report, function_body, tmp_path)
    sqnr_by_id = {f"tensor-{layer.tensor}": layer.own.sqnr for layer in report.layers}
    assert [sqnr_by_id[row_id] for row_id in ascending_ids] == sorted(sqnr_by_id.values())
    assert [sqnr_by_id[row_id] for row_id in descending_ids] == sorted(sqnr_by_id.values(), reverse=True)
