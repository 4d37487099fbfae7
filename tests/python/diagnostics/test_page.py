"""`Report.save`, as a browser sees it."""

import html
import linecache
import re
import subprocess

import pytest
import torch

import fusile
import processes


@pytest.fixture
def rendered(tmp_path):
    def render(page):
        (tmp_path / "page.html").write_text(page)
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            f"--user-data-dir={tmp_path / 'profile'}",
        ]
        command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    return render


def saved(report, tmp_path):
    report.save(tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def thirty_layers(x, weight):
    for _ in range(30):
        x = (x + x.softmax(-1) @ weight).logcumsumexp(-1)
    return x


@pytest.mark.parametrize("measure", [False, True])
def test_equal_layers_are_shown_once_on_a_page_that_needs_nothing_else(measure, rendered, tmp_path):
    report = fusile.explain(thirty_layers, torch.randn(8, 16), torch.randn(16, 16), measure=measure)
    page = rendered(saved(report, tmp_path))
    assert (len(report.steps), page.count("<details>"), page.count("<circle")) == (120, 4, 4)
    assert "30 \N{MULTIPLICATION SIGN} _softmax" in page
    assert ("Where the time goes" in page, "Share of the copy bandwidth" in page) == (measure, measure)
    assert "x.softmax(-1) @ weight" in page
    assert html.escape(report.kernels[0].source, quote=False) in page
    assert set(re.findall(r'(?:src|href)="(.)', page)) == {"#"}


def test_names_and_source_stay_text(rendered, tmp_path):
    attack = "</pre></svg><img src=x onerror='document.title=1+1'><script>document.title=1+1</script>"
    name, source = f"{tmp_path}/<img src=y>.py", f'def fn(x):\n    return x.exp()  # "{attack}\n'
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), scope := {})
    report = fusile.explain(scope["fn"], torch.ones(4), measure=True)

    page = rendered(saved(report, tmp_path))
    assert "<title>Fusile report</title>" in page
    assert html.escape(attack, quote=False) in page
    assert not re.search("<img|<script", page)
    (frame,) = re.findall(r'^<iframe sandbox srcdoc="([^"<>]*)"[^<>]*></iframe>$', report._repr_html_())
    assert html.unescape(frame) == saved(report, tmp_path)


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    source = """
        import resource, signal, sys, torch, fusile

        report = fusile.explain(lambda x: x + 1, torch.ones(3))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            report.save(sys.argv[1])
        except OSError as error:
            print(error)
    """
    page = tmp_path / "report.html"
    page.write_text("old")
    assert str(page) in processes.run(source, page)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(page, "old")]
