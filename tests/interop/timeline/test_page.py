"""The page of `timeline --html` and `stats --html`, in a real browser."""

import io
import json

import accident_jobs
import matplotlib.image
import numpy as np
import pytest
from browser import Browser
from safetensors.numpy import save_file

HOSTILE = "</script><script>window.ran=1;alert(1)</script><img src=x onerror=alert(2)><!--{{page.js}}&amp;"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.complaints()


@pytest.fixture(scope="module")
def accident(tmp_path_factory):
    job = accident_jobs.Job(tmp_path_factory.mktemp("run"), seed=0, accident="row")
    return job.folder, accident_jobs.under_trainer(job)


def pixels(browser):
    return matplotlib.image.imread(io.BytesIO(browser.screenshot()))[..., :3]


def drawing(browser, selector):
    return browser.evaluate(f"document.querySelector('{selector}').toDataURL()")


def write_walk(folder, names, steps, spike):
    """Weights that walk at random. The last one leaps at step `spike`."""
    draw = np.random.default_rng(0)
    weights = draw.normal(size=(len(names), 8, 8)).astype(np.float32)
    for step in range(1, steps + 1):
        weights += draw.normal(size=weights.shape) / 100
        weights[-1] *= 10 if step == spike else 1
        (folder / f"step-{step}").mkdir(parents=True)
        save_file(dict(zip(names, weights, strict=True)), folder / f"step-{step}" / "model.safetensors")


def test_the_page_opens_at_the_culprit_and_answers_to_its_controls(ckptfs, browser, accident, tmp_path):
    run, truth = accident
    ckptfs.run("timeline", run, "--html", tmp_path / "page.html", status=1)
    samples = json.loads(ckptfs.run("timeline", run, "--all", "--json", status=1).stdout)
    browser.open(tmp_path / "page.html")
    assert browser.texts("#findings .path")[0] == f"model/{truth.names[0]}"
    assert browser.texts("#findings .detail")[0].startswith(f"checkpoint-{truth.step}, row {truth.row}:")
    assert browser.texts("#selected") == truth.names
    log = json.loads((run / "checkpoint-36" / "trainer_state.json").read_text())["log_history"]
    assert browser.evaluate("about.losses.map(([, loss]) => loss)") == [entry["loss"] for entry in log]
    assert browser.evaluate("document.querySelector('#loss').clientHeight") > 0

    browser.click("#map", across=0.99, down=0.01)
    assert browser.texts("#selected") == ["lm_head.weight"]
    maps = set()
    for measure, path, column in (
        ("weight RMS", "model/lm_head.weight", "rms"),
        ("relative movement", "model/lm_head.weight", "movement"),
        ("Adam's update size", "optim/lm_head.weight/exp_avg", "update"),
        ("largest value", "model/lm_head.weight", "max_abs"),
    ):
        browser.choose("#measure", measure)
        (sample,) = (row for row in samples if (row["path"], row["step"]) == (path, "checkpoint-36"))
        place, figure = browser.texts("#readout")[0].split(f": {measure} ")
        assert place == "lm_head.weight, checkpoint-36"
        assert float(figure) == pytest.approx(sample[column], rel=0.02)
        assert measure in browser.texts("#curves figcaption")
        maps.add(drawing(browser, "#map"))
    assert len(maps) == 4

    browser.click("#findings button")
    assert browser.texts("#selected") == truth.names
    browser.type("#filter", "layers.1.*norm")
    assert browser.evaluate("state.rows.map((row) => row.name)") == [
        f"model.layers.1.{name}_layernorm.weight" for name in ("input", "post_attention")
    ]
    browser.type("#filter", "nonesuch")
    assert browser.texts("#count") == ["No findings"]


def test_light_and_dark_both_have_contrast(ckptfs, browser, accident, tmp_path):
    """The ramp runs from blue to orange, and on each side its lightness changes steadily, which any eye can follow."""
    ckptfs.run("timeline", accident[0], "--html", tmp_path / "page.html", status=1)

    def luminance(colour):
        parts = np.array([int(colour[at : at + 2], 16) for at in (1, 3, 5)]) / 255
        return ((parts + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    for scheme, sign in (("light", 1), ("dark", -1)):
        browser.open(tmp_path / "page.html", scheme)
        assert sign * (np.median(pixels(browser)) - 0.5) > 0.3
        theme = browser.evaluate("state.theme")
        for ink in ("ink", "faint", "alarm", "line"):
            assert (luminance(theme["panel"]) / luminance(theme[ink])) ** sign > 4.5
        ramp = sign * np.diff([luminance(colour) for colour in theme["ratio"].split()])
        assert list(np.sign(ramp)) == [1, 1, -1, -1]


def test_names_stay_text(ckptfs, browser, tmp_path):
    run = tmp_path / "<img src=x onerror=alert(3)>"
    write_walk(run, ["a.weight", "b.weight", "c.weight", HOSTILE], steps=6, spike=5)
    for step in list(run.iterdir()):
        step.rename(run / f"<script>{step.name}")
    ckptfs.run("timeline", run, "--html", tmp_path / "run.html", status=1)
    ckptfs.run("stats", run / "<script>step-5", "--html", tmp_path / "step.html")
    for page in ("run.html", "step.html"):
        browser.open(tmp_path / page)
        browser.type("#filter", "</script>")
        browser.click("#map")
        assert browser.texts("#selected") == [HOSTILE]
        assert run.name in browser.texts("#title")[0]
        assert browser.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 2, 0]
        assert not browser.complaints()


def test_one_checkpoint_is_drawn_by_state(ckptfs, browser, accident, tmp_path):
    step = accident[0] / "checkpoint-36"
    rows = json.loads(ckptfs.run("stats", step, "--json", "--html", tmp_path / "page.html").stdout)
    browser.open(tmp_path / "page.html")
    browser.click("#map", across=0.99, down=0.01)
    (row,) = (row for row in rows if row["path"] == "optim/lm_head.weight/exp_avg_sq")
    place, figure = browser.texts("#readout")[0].split(": RMS ")
    assert place == "lm_head.weight, exp_avg_sq"
    assert float(figure) == pytest.approx(row["rms"], rel=0.05)


def test_2000_tensors_by_200_steps_cost_no_more_than_a_screenful(ckptfs, browser, tmp_path):
    names = [f"layers.{number // 10}.part{number % 10}.weight" for number in range(2000)]
    write_walk(tmp_path / "run", names, steps=200, spike=150)
    ckptfs.run("timeline", tmp_path / "run", "--html", tmp_path / "page.html", status=1)
    browser.open(tmp_path / "page.html")
    assert browser.texts("#findings .path") == [f"model/{names[-1]}"]
    browser.choose("#grouping", "tensors")
    painted = browser.evaluate("""{
        let count = 0;
        const { fillRect } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillRect = function (...box) { count++; fillRect.apply(this, box); };
        document.querySelector("#scroller").onscroll();
        count;
    }""")
    assert 20 * 199 < painted < 40 * 200
    assert browser.evaluate("document.querySelectorAll('*').length") < 200
    browser.click("#map", across=0.9, down=0.99)
    assert browser.texts("#selected") == names[-1:]
