"""junit.xml, summary.md and index.html say what report.json does, and users' text stays text in them."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

MARKUP = "<img src=x> &lt; ]]> \"'` [a](b) *c* _d_ ~~e~~ | $(touch owned) ``` é"
CONTROLS, CONTROLS_SHOWN = "\n# h\x1b\x01\uffff", r"\x0a# h\x1b\x01\xef\xbf\xbf"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def suite_of(run):
    (suite,) = ElementTree.parse(run.folder / "junit.xml").getroot()
    for ending in ("failure", "error"):
        assert int(suite.get(ending + "s")) == len(suite.findall(f"testcase/{ending}"))
    assert int(suite.get("tests")) == len(suite.findall("testcase")) > 0
    return suite


def pictures_of(attncheck, fault, **case):
    (finding,) = attncheck.reported("replay", fault, attncheck.case(**case)).report["findings"]
    return {picture["kind"]: picture for picture in finding["original_pictures"]}


@pytest.mark.parametrize(
    ("arguments", "code", "failures", "errors", "word"),
    [
        (("fuzz", "cpu", "--cases", 5), 0, 0, 0, "PASS"),
        (("fuzz", "fault:head-dim-cap", "--cases", 20, "--seed", 1), 1, 1, 0, "FAIL"),
        (("fuzz", "cpu", "--cases", 0), 3, 0, 1, "TOO LITTLE"),
        (("gate", "./missing.so"), 3, 0, 1, "TOO LITTLE"),
    ],
)
def test_every_format_has_the_verdict(attncheck, arguments, code, failures, errors, word):
    attncheck.reported("replay", "cpu", attncheck.case())
    run = attncheck.reported(*arguments, *attncheck.small)
    suite = suite_of(run)
    assert (run.code, run.report["exit_code"]) == (code, code)
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (failures, errors)
    assert word in (run.folder / "summary.md").read_text().splitlines()[0]
    assert Page(run.folder / "index.html").text.split()[0].rstrip(":") == word.split()[0]


def test_the_heat_map_shows_the_wrong_channels(attncheck):
    error = pictures_of(attncheck, "fault:head-dim-cap", q_len=300, kv_len=5, head_dim=40)["error"]
    assert (error["rows"], error["row_step"], len(error["cells"])) == (300, 4, 75)
    assert all(set(row[:32]) <= set("012") and set(row[32:]) <= set("3456") for row in error["cells"])


def test_the_observed_mask_shows_the_padding_that_leaks(attncheck):
    pictures = pictures_of(attncheck, "fault:mesh-pad-leak", q_len=2, kv_len=5, mesh=4, values="negative")
    assert pictures["expected-mask"]["cells"] == ["#####"] * 2
    observed = pictures["observed-mask"]
    assert (observed["cells"], observed["column_shard"], observed["fits"]) == (["#####PPP"] * 2, 2, True)


@pytest.fixture
def awkward(attncheck):
    """A merged report in which each text that a user or a kernel chooses holds markup."""
    library = os.fsencode(MARKUP + CONTROLS) + b"\xff.so"
    shutil.copy(attncheck.path.parent / "misbehaving.so", attncheck.folder / os.fsdecode(library))
    case = attncheck.case(MARKUP + ".json", kv_len=7)
    attncheck("replay", os.fsdecode(library) + ":error", case, "--report", "direct")
    report = json.loads((attncheck.folder / "direct" / "report.json").read_text())
    text = MARKUP + CONTROLS
    report.update(device=text, versions={text: text}, not_judged={text: 1}, paths={text: {text: 1}})
    report.update(
        stopped_because=text, known=[{"where": [], "kind": "hang", "message": text, "reason": text}]
    )
    report["coverage"]["sizes"]["judged"][text] = 1
    report["findings"][0].update({"diagnosis": "    - " + MARKUP, "pass": text, "unusual_input": text})
    (attncheck.folder / MARKUP).mkdir()
    (attncheck.folder / MARKUP / "report.json").write_text(json.dumps(report))
    assert attncheck("merge", MARKUP, "--report", "merged").code == 1
    return attncheck.folder


@pytest.mark.parametrize("name", ["direct", "merged"])
def test_text_stays_text(attncheck, awkward, name):
    folder, shown = awkward / name, MARKUP + CONTROLS_SHOWN

    page = Page(folder / "index.html")
    assert shown in page.text
    assert "img" not in [tag for tag, _ in page.tags]
    assert all(attrs["href"].startswith(("findings/", "#")) for _, attrs in page.tags if "href" in attrs)

    (suite,) = ElementTree.parse(folder / "junit.xml").getroot()
    assert shown in suite.get("name")

    blocks = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((folder / "summary.md").read_text())
    )
    inline = [token for block in blocks for token in block.children or []]
    assert {token.type for token in inline} <= {"text", "strong_open", "strong_close"}
    assert any(shown in token.content for token in inline)
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h2", "h3"]
    assert not any(block.type in ("code_block", "html_block") or block.level > 3 for block in blocks)

    if name == "direct":
        (fenced,) = [block.content for block in blocks if block.type == "fence"]
        assert fenced.strip() in page.text
        assert fenced in suite.find("testcase/failure").text
        path = f"{attncheck.path.parent}:{os.environ['PATH']}"
        assert (
            subprocess.run(["bash", "-c", fenced], cwd=awkward, env={"PATH": path}, check=False).returncode
            == 1
        )
    assert not (awkward / "owned").exists()


# The pages allow no script, so another page measures them.
MEASURE = """<pre></pre><script>
function measure(frame) {
  const page = frame.contentDocument, style = frame.contentWindow.getComputedStyle(page.body);
  const marks = [...page.querySelectorAll("svg path:first-child, .bar")];
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: style.backgroundColor,
    text: style.color,
    images: page.images.length,
    drawn: marks.map(mark => mark.getBoundingClientRect()).filter(box => box.width * box.height > 0).length,
  };
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.querySelector("pre").textContent = JSON.stringify(frames.map(measure));
};
</script>"""


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


def test_the_pages_in_a_browser(attncheck, awkward):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("Chromium is not installed")
    attncheck(
        "replay",
        "fault:mesh-pad-leak",
        attncheck.case(q_len=70, kv_len=70, mesh=8, values="negative"),
        "--report",
        "pictures",
    )
    assert (
        attncheck("score", "head-dim-cap", "--peer-cases", 0, "--variant-cases", 0, "--report", "score").code
        == 0
    )
    folders = ["merged", "pictures", "score"]
    frames = [
        f'<iframe width="{width}" src="{name}/index.html"></iframe>'
        for name in folders
        for width in (340, 1200)
    ]
    (awkward / "measure.html").write_text("".join(frames) + MEASURE)

    for dark in (False, True):
        options = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--allow-file-access-from-files",
            "--dump-dom",
        ]
        options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        options += [
            f"--user-data-dir={awkward / 'profile'}",
            f"--blink-settings=preferredColorScheme={int(not dark)}",
        ]
        done = subprocess.run(
            [browser, *options, (awkward / "measure.html").as_uri()],
            capture_output=True,
            text=True,
            timeout=300,
            check=True,
        )
        pages = json.loads(done.stdout.partition("<pre>")[2].partition("</pre>")[0])
        assert len(pages) == len(frames)
        for page in pages:
            assert (page["overflow"], page["images"], page["drawn"] > 0) == (0, 0, True), pages
            assert (brightness(page["background"]) < 64) == dark
            assert abs(brightness(page["background"]) - brightness(page["text"])) > 160
