import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from loom.message import (
    Assistant,
    System,
    ToolCall,
    ToolResult,
    User,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
)
from tests.support import require

TRAP = "</pre><script>document.title='owned'</script><img src=x> \x1b[31m $x^$"


def history(task="Audit the orders."):
    messages = [System("Be brief."), User(task), Assistant("Yes."), User("Go on.")]
    for n in range(20):
        call = ToolCall(f"c{n}", "read", {"order": f"ORD-{max(n - 9, 0):04}"})
        result = ToolResult(f"next: ORD-{n:04}. " + "All is well here. " * 50, call.id)
        messages += [Assistant([call]), result]
    return [*messages, Assistant("Done.")]


def policies(loom, path, *options):
    ran = loom("replay", path, "--budget", 1500, "--json", *options)
    assert (ran.code, ran.err) == (0, "")
    return json.loads(ran.out)["policies"]


def test_the_table_shows_the_figures_of_the_json(loom, save):
    path = save(to_openai(history()))
    found = policies(loom, path)
    assert found["everything"]["over_budget"] > 0 == found["memory"]["over_budget"]
    assert found["sliding trim"]["invalid_windows"] > 0 == found["memory"]["invalid_windows"]
    assert found["sliding trim"]["missing_identifiers"] > found["memory"]["missing_identifiers"]
    table = loom("replay", path, "--budget", 1500).out
    for name, total in found.items():
        assert total["requests"] == 22
        assert re.search(
            rf"(?i){name} +{total['tokens_sent']:,} +{total['tokens_billed']:,}", table
        )


def test_the_headline_is_against_the_best_other_policy_on_each_measure(loom, save):
    path = save(to_openai(history()))
    others = policies(loom, path)
    memory, _ = others.pop("memory"), others.pop("everything")
    cheapest = min(others, key=lambda name: others[name]["tokens_billed"])
    ratio = memory["tokens_billed"] / others[cheapest]["tokens_billed"]
    fewest = min(total["unusable_identifiers"] for total in others.values())
    printed = loom("replay", path, "--budget", 1500).out
    assert {"trim to half", "mask old results"} <= others.keys()
    assert (
        f"{ratio:.2f}x that of the cheapest other policy within the budget ({cheapest})" in printed
    )
    assert f"unusable, against {fewest} for" in printed


def test_each_of_several_budgets_gives_its_own_figures_and_the_page_plots_them(loom, save):
    path = save(to_openai(history()))
    ran = loom("replay", path, "--budget=3000", "--budget=1500", "--json", "--html=page.html")
    small, large = json.loads(ran.out)["budgets"]
    assert (small["policies"], large["budget"]) == (policies(loom, path), 3000)
    plot = Path("page.html").read_text("utf-8").partition("</svg>")[0]
    assert all(f">{label}<" in plot for label in ("Unusable identifiers", "1.5k", "3k"))


def test_ledger_last_is_left_out_of_long_conversations_unless_asked_for(loom, save, monkeypatch):
    monkeypatch.setattr("loom.cli._replay._MOST_REQUESTS_FOR_LEDGER_LAST", 21)
    path = save(to_openai(history()))
    ran = loom("replay", path, "--budget=1500", "--budget=2000", "--html=page.html")
    assert ran.code == 0 and "--ledger-last" in ran.err
    assert "Ledger last" not in ran.out + Path("page.html").read_text("utf-8")
    assert "ledger last" in policies(loom, path, "--ledger-last")


def test_bills_of_nothing_can_be_plotted(loom, save):
    free = ("--cached-price=0", "--new-price=0", "--html=page.html")
    assert loom("replay", save(to_openai(history())), "--budget=5", "--budget=900", *free).code == 0


def test_every_format_gives_the_same_figures(loom, save):
    writers = (to_openai, to_openai_responses, to_anthropic, to_gemini)
    first, *others = [policies(loom, save(write(history()))) for write in writers]
    assert others == [first] * 3


def test_prices_and_tool_schemas_count(loom, save):
    plain = policies(loom, save(to_openai(history())), "--cached-price", 2, "--new-price", 2)
    assert all(total["tokens_billed"] == 2 * total["tokens_sent"] for total in plain.values())
    body = {"messages": to_openai(history()), "tools": [{"function": {"name": "read"}}]}
    assert (
        policies(loom, save(body))["everything"]["tokens_sent"] > plain["everything"]["tokens_sent"]
    )


def test_an_encoding_changes_the_count(loom, save, vocabulary):
    path = save(to_openai(history()))
    assert policies(loom, path, "--encoding", "o200k_base") != policies(loom, path)


def test_a_budget_too_small_is_not_shown_as_a_saving(loom, save):
    assert "raise --budget" in loom("replay", save(to_openai(history())), "--budget", 5).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", 0], "--budget"),
        (["--budget", 99, "--new-price", "inf"], "finite"),
        (["--budget", 99, "--encoding", "o2k"], "no encoding 'o2k'"),
        (["--budget", 99, "--html", "no/such/page.html"], "a folder that exists"),
        (["--budget", 99, "--html", "chat.json"], "the transcript itself"),
    ],
)
def test_mistakes_are_named(loom, save, options, message):
    ran = loom("replay", save(to_openai(history())), *options)
    assert ran.code == 2 and message in ran.err


def test_a_file_with_no_reply_is_refused(loom, save):
    assert "no assistant message" in loom("replay", save(to_openai([User("Hi")])), "--budget=9").err


def test_json_is_the_same_in_every_process_and_the_bar_keeps_to_the_terminal(save):
    path = save(to_openai(history()))
    command = [sys.executable, "-m", "loom", "replay", path, "--budget=1500", "--json"]
    screen, terminal = pty.openpty()
    outputs = {
        subprocess.check_output(
            command, stderr=errors, env=os.environ | {"PYTHONHASHSEED": seed, "TERM": "xterm"}
        )
        for seed, errors in (("1", subprocess.STDOUT), ("2", terminal))
    }
    os.close(terminal)
    drawn = os.read(screen, 10_000)
    os.close(screen)
    assert len(outputs) == 1 and b"Replaying" in drawn


# The page allows no script, so a second page holds it in a frame and reports what was drawn.
PROBE = """<iframe src="page.html" width="1000" height="800"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  all("body > details:not(.compaction)").forEach((list) => list.open = true);
  const digest = page.querySelector(".compaction pre"), hidden = !digest.checkVisibility();
  page.querySelector(".compaction summary").click();
  seen.textContent = encodeURIComponent(JSON.stringify({
    title: page.title,
    foreign: all("script, img, link, iframe").length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    chart: [all("svg")[0].getBoundingClientRect().height, page.querySelector(".key").innerText],
    billed: all("table")[0].tBodies[0].rows[5].cells[2].innerText,
    compactions: all(".compaction").length,
    opens: hidden && digest.checkVisibility(),
    digest: digest.innerText,
  }));
};</script>"""


@pytest.mark.parametrize("copies", [1, 2])
def test_the_page_in_a_browser(loom, save, tmp_path, copies):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    require(browser, "Chromium is not on PATH")
    path = save([{"id": TRAP, "messages": to_openai(history(TRAP))}] * copies)
    memory = policies(loom, path, "--html", "page.html")["memory"]
    options = [
        *("--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    probe = Path(save(PROBE, "probe.html")).as_uri()
    dom = subprocess.check_output([browser, *options, probe], text=True)
    seen = json.loads(unquote(re.search(r'id="seen">([^<]*)', dom)[1]))
    height, labels = seen.pop("chart")
    assert height > 200 and re.search("Trim to half.*Memory.*Compaction.*Budget", labels)
    assert "<script>document.title='owned'</script>" in seen.pop("digest")
    assert seen == {
        "title": "Loom replay",
        "foreign": 0,
        "fetched": 0,
        "overflows": False,
        "billed": f"{memory['tokens_billed']:,}",
        "compactions": memory["compactions"],
        "opens": True,
    }
