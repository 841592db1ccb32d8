"""An admin's first hour, in a real browser on a real pool. Each test builds on those before it."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import Error, expect

from tests.console.browser import DESKTOP, MARKUP, PHONE, card, chromium, go, press, sign_in, visit
from tests.end_to_end.pool import pool
from tests.mock_http import MockServer
from tests.runtime.tiny import LAYERS, save_tiny

ATTIC, GARAGE = f"={MARKUP}", "车库, east"  # the workers' names
GB = 0.00055  # on each. The tiny model needs 0.00077, and with one layer it fits twice
PAGES = {
    "Pool": "No machines yet",
    "Models": "No models yet",
    "Playground": "No chat model yet",
    "Jobs": "No jobs yet",
    "Keys": "No keys yet",
    "Invites": "No open invites",
    "Usage": "Nothing used in this period",
    "Log": None,
}
MEDIA_ENGINE = Path(__file__).with_name("media_engine.py")
SCRIPTED = {"SCRIPTED_FOLDER": ".", "SCRIPTED_LAYERS": str(LAYERS)}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def it(tmp_path_factory, browser):
    with pool(tmp_path_factory.mktemp("console"), silence=60) as it:
        yield it


@pytest.fixture(scope="module")
def tab(browser, it):
    with visit(browser, it.server.root) as page:
        yield page


@pytest.fixture
def page(tab):
    yield tab
    faults, tab.faults[:] = [*tab.faults], []
    assert not faults


def add_model(page, folder, alias):
    go(page, "Models")
    press(page, "Add a model")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Model", exact=True).fill(str(folder))
    dialog.get_by_label("Alias").fill(alias)
    dialog.get_by_label("Keep it loaded").check()
    return dialog


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def test_only_the_admin_key_signs_in_and_no_cookie_is_set(page, it):
    page.goto("/#/keys")
    sign_in(page, "密钥")
    expect(page.get_by_role("alert")).to_contain_text("only plain letters")
    sign_in(page, "gp-wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this pool's admin key")
    sign_in(page, f" {it.server.key} ")
    expect(page.get_by_role("heading", level=1)).to_have_text("Keys")
    stored = page.context.storage_state()
    assert stored["cookies"] == []
    assert it.server.key not in json.dumps(stored)


def test_every_empty_page_offers_the_next_step(page):
    for name, title in PAGES.items():
        go(page, name)
        if title:
            expect(page.locator(".empty h2")).to_have_text(title)
            expect(page.locator(".empty .button")).to_be_visible()
    expect(page.get_by_role("row").last).to_contain_text("Signed in to the console")


def test_a_machine_joins_by_the_line_that_the_keyboard_alone_can_get(page, it):
    go(page, "Pool")
    for key in ("Tab", "Enter", "Enter"):  # from the heading to the invite's button, and through its form
        page.keyboard.press(key)
    dialog = page.get_by_role("dialog", name="Invite a machine")
    words = shlex.split(dialog.locator("pre").inner_text())
    expect(dialog).to_contain_text("works only on the server's own machine")
    settings = {"GPU_WORKER_NAME": ATTIC, "GPU_MAX_MEMORY_GB": str(GB), "GPU_REGION": "europe-west"}
    settings |= {"GPU_LLM_MODEL": "", "GPU_MODELS_DIR": "models"} | SCRIPTED
    it.add_worker(ATTIC, flags=words[words.index("worker") + 1 :], env=settings, wait=False)
    expect(dialog).to_contain_text(f"{ATTIC} has joined the pool")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Invite a machine").first).to_be_focused()
    expect(page.locator(".region", has_text="europe-west").get_by_role("article")).to_contain_text("lending")


def test_a_model_that_needs_two_machines_shows_its_download_and_who_holds_which_layers(page, it):
    folder = save_tiny(it.folder / "wide", "llama", {"tie_word_embeddings": True})
    expect(card(page, ATTIC).get_by_role("progressbar")).to_be_visible()  # it has measured its memory
    dialog = add_model(page, folder / "missing", "wide")
    press(dialog, "Add")
    expect(dialog.get_by_role("alert")).to_contain_text("missing")
    dialog.get_by_label("Model", exact=True).fill(str(folder))
    press(dialog, "Check the fit")
    expect(dialog).to_contain_text("It does not fit now.")
    press(dialog, "Add")
    expect(dialog).to_contain_text("will be placed once there is room")
    press(dialog, "Close")

    (hold := it.folder / "worker-1" / "download").parent.mkdir()
    hold.touch()
    it.lend(GARAGE, GB, env=SCRIPTED | {"SCRIPTED_NAME": GARAGE}, engine=True)
    rows = card(page, "wide").locator(".layers li")
    expect(rows.filter(has_text=GARAGE)).to_contain_text("downloading, 25%")
    hold.unlink()
    expect(card(page, "wide").locator(".badge")).to_have_text("ready")

    members = it.placement["rings"][0]["members"]
    assert {each["worker"] for each in members} == {ATTIC, GARAGE}
    for row, member in zip(rows.all(), members, strict=True):
        start, end = member["layers"].values()
        expect(row).to_contain_text(f"{member['worker']}layers {start}:{end}")
        track, held = (row.locator(each).bounding_box() for each in (".track", ".held"))
        drawn = held["x"] - track["x"], held["width"]
        assert [each / track["width"] * LAYERS for each in drawn] == pytest.approx(
            [start, end - start], abs=0.02
        )

    card(page, "wide").get_by_role("link", name="Try it").click()
    answer = say(page, '{"tokens": 3}')
    expect(answer.locator(".prose")).to_have_text("0 1 2")
    expect(answer.locator("footer .machine")).to_have_text([each["worker"] for each in members])


def test_a_chat_streams_and_shows_where_it_moved_when_its_machine_leaves(page, it):
    go(page, "Models")
    press(page, "Remove wide")
    press(page.get_by_role("dialog"), "Remove")
    expect(card(page, "wide")).to_have_count(0)
    folder = save_tiny(it.folder / "small", "llama", {"tie_word_embeddings": True, "num_hidden_layers": 1})
    press(add_model(page, folder, "small"), "Add")
    expect(card(page, "small").locator(".held.ready")).to_have_count(1)
    (first,) = (part["worker"] for part in it.placement["parts"] if part["state"] == "ready")
    (second,) = {ATTIC, GARAGE} - {first}
    it.stayed = it.named(second)

    go(page, "Playground")
    expect(page.get_by_label("Model")).to_have_value("small")
    press(page, "New chat")
    answer = say(page, json.dumps({"tokens": 6, "fault": "stall", "at": 3, "only": first}))
    expect(answer.locator(".prose")).to_have_text("0 1 2")
    expect(answer.locator("footer .machine")).to_have_text(first)

    go(page, "Pool")
    expect(card(page, first)).to_contain_text("1 task running")
    assert it.named(first).command("leave").returncode == 0
    expect(card(page, first)).to_have_count(0)
    expect(card(page, second)).to_contain_text("lending")

    go(page, "Playground")
    expect(answer.locator(".prose")).to_have_text(f"0 1 2 Moved from{first}to{second}3 4 5")
    expect(answer.locator("footer")).to_contain_text(re.compile(f"^{re.escape(second)}.* 6 tokens"))


def test_stopping_an_answer_cancels_its_work(page, it):
    answer = say(page, '{"tokens": 6, "fault": "stall", "at": 1}')
    expect(answer.locator(".prose")).to_have_text("0")
    page.keyboard.press("Escape")
    expect(answer.locator("footer")).to_contain_text("stopped")
    it.stayed.wait_for(lambda: it.stayed.journal("submitted")[-1] in it.stayed.journal("cancelled"))


def test_the_pool_charts_the_traffic_and_says_why_a_machine_is_not_lending(page, it):
    go(page, "Pool")
    expect(page.locator(".chart").first).to_contain_text("10 tokens in all")
    expect(page.locator(".chart").last.locator("figcaption")).to_contain_text("median")
    expect(page.locator(".stat", has_text="Requests")).to_contain_text("1 moved")
    page.locator(".columns").first.press("ArrowLeft")
    expect(page.locator(".tip:visible")).to_contain_text("tokens/s")

    (focused := page.get_by_role("button", name=f"Remove {it.stayed.name}")).focus()
    assert it.stayed.command("pause").returncode == 0
    expect(card(page, it.stayed.name)).to_contain_text("Not lending: its owner paused it")
    expect(focused).to_be_focused()  # though its card has changed around it


def test_a_charts_scale_is_exact_for_little_traffic_and_long_waits(page):
    spell = """async () => {
        const { short, duration } = await import("/static/js/format.js");
        return [short(0.06), short(0.03), duration(200), duration(100), duration(600)];
    }"""
    assert page.evaluate(spell) == ["0.06", "0.03", "3.3 min", "1.7 min", "10 min"]


def test_a_new_key_works_and_its_job_is_shown_and_cancelled(page, it):
    go(page, "Keys")
    press(page, "Create a key")
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_label("Requests a minute").fill("7")
    page.keyboard.press("Enter")
    theirs = {"X-API-Key": page.locator("dialog pre").first.inner_text()}
    press(page, "Done")
    expect(page.get_by_role("row").last).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*7 a minute"))
    params = {"model": "small", "messages": [{"role": "user", "content": "Hi"}]}
    job = it.server.http.post("/api/v1/jobs", json={"type": "llm", "params": params}, headers=theirs).json()

    go(page, "Jobs")
    press(page.get_by_role("row").filter(has_text=MARKUP).filter(has_text="queued"), "Open")
    press(page, "Cancel the job")
    expect(page.get_by_role("dialog")).to_contain_text("cancelled")
    press(page, "Close")
    path = f"/api/v1/jobs/{job['job_id']}"
    assert it.server.http.get(path, headers=theirs).json()["status"] == "cancelled"

    go(page, "Keys")
    press(page, "Revoke")
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.get_by_role("row").last).to_contain_text("revoked")
    assert it.server.http.get(path, headers=theirs).status_code == 401


def test_an_invite_is_listed_until_it_is_withdrawn(page, it):
    worker_id = it.invite(guest=True)["worker_id"]
    go(page, "Invites")
    expect(page.get_by_role("row")).to_contain_text(["Expires", f"{worker_id}guest"])
    press(page, "Withdraw")
    press(page.get_by_role("dialog"), "Withdraw")
    expect(page.get_by_text("No open invites")).to_be_visible()
    go(page, "Log")
    expect(page.get_by_role("row").nth(1)).to_contain_text(f"Invite withdrawn{worker_id}")


def test_names_stay_text_in_the_usage_and_its_csv(page):
    go(page, "Usage")
    press(page, "Lender")
    expect(page.get_by_role("cell", name=ATTIC)).to_be_visible()
    with page.expect_download() as saved:
        press(page, "Export CSV")
    rows = list(csv.DictReader(io.StringIO(saved.value.path().read_text("utf-8-sig"))))
    assert {row["worker_name"] for row in rows} == {f"'{ATTIC}", GARAGE}
    assert sum(int(row["completion_tokens"]) for row in rows) == 10


def test_a_models_markup_stays_text_in_a_chat_with_pictures(page, it, tmp_path):
    kinds = ("vision", "image_gen", "whisper", "embedding", "rerank")
    (folder := it.folder / "worker-2").mkdir()
    engines = {each: {"model_id": f"owner/{each}"} for each in kinds}
    (folder / "config.yaml").write_text(json.dumps({"engines": engines}))
    it.studio = it.add_worker("studio", env={"GPU_LLM_MODEL": ""}, engine=MEDIA_ENGINE)
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "picture.png")

    go(page, "Playground", "Vision")
    expect(page.get_by_label("Model")).to_have_value("owner/vision")
    expect(page.get_by_label("Model")).to_have_text(re.compile("^vision"))
    page.locator("input[type=file]").set_input_files(picture)
    expect(page.get_by_alt_text("The attached picture")).to_be_visible()
    expect(say(page, "Look")).to_contain_text("1+1")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    answer = say(page, f"{MARKUP} [a](javascript:b) **c**\n```html\n<script>d</script>\n```")
    expect(answer.locator(".prose")).to_have_text(f"3+1 {MARKUP} [a](javascript:b) c<script>d</script>")
    expect(answer.locator("pre")).to_have_text("<script>d</script>")
    expect(answer.locator("img, a, script")).to_have_count(0)


def test_a_refused_message_keeps_its_picture_even_one_that_the_browser_cannot_draw(page, tmp_path):
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "scan.tiff")
    press(page, "New chat")
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("-1")
    page.locator("input[type=file]").set_input_files(picture)
    expect(page.locator(".attached")).to_have_text("scan.tiff")
    expect(say(page, "Look").get_by_role("alert")).to_contain_text("temperature")
    expect(page.get_by_label("Message")).to_have_value("Look")
    page.get_by_label("Temperature").clear()
    press(page, "Send")
    expect(page.locator(".prose").last).to_have_js_property("textContent", "1+1 Look")


def test_each_other_type_has_a_bench_whose_result_comes_into_view_on_a_phone(page):
    page.set_viewport_size(PHONE)
    output = page.locator(".output")
    go(page, "Playground", "Images")
    page.get_by_label("Size").fill("large")
    press(page, "Draw")
    expect(page.get_by_role("alert")).to_contain_text("WIDTHxHEIGHT")
    page.get_by_label("Size").clear()
    page.get_by_label("Seed").fill("0")
    press(page, "Draw")
    expect(output.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(output).to_contain_text(re.compile("Seed 0.*studio"))
    expect(output).to_be_in_viewport(ratio=0.99)

    go(page, "Playground", "Speech")
    page.get_by_label("Recording").set_input_files(
        {"name": "a", "mimeType": "text/plain", "buffer": MARKUP.encode()}
    )
    press(page, "Transcribe")
    expect(output.locator("pre")).to_have_text(MARKUP)

    go(page, "Playground", "Embeddings")
    page.get_by_label("Texts").fill("aa\n\nab\nb")
    page.get_by_label("Truncate").check()
    with page.expect_request("**/v1/embeddings") as sent:
        press(page, "Embed")
    assert sent.value.post_data_json["truncate"]
    expect(output.get_by_role("listitem")).to_have_text(["aa1.00", "ab0.71", "b0.00"])

    go(page, "Playground", "Rerank")
    page.get_by_label("Query").fill("cat")
    page.get_by_label("Documents").fill("a dog\na cat")
    press(page, "Rank")
    expect(output.get_by_role("listitem")).to_have_text(["a cat1.00", "a dog0.00"])
    page.set_viewport_size(DESKTOP)


def test_stopping_a_picture_cancels_its_work_and_keeps_the_last_one(page, it):
    go(page, "Playground", "Images")
    press(page, "Draw")
    expect(page.locator(".output img")).to_be_visible()
    page.get_by_label("Prompt").fill("for ever")
    press(page, "Draw")
    it.studio.wait_for(lambda: it.studio.journal("submitted"))
    press(page, "Stop")
    it.studio.wait_for(lambda: it.studio.journal("submitted")[-1] in it.studio.journal("cancelled"))
    expect(page.locator(".output img")).to_be_visible()
    expect(page.get_by_role("alert").or_(page.get_by_role("button", name="Stop"))).to_have_count(0)


def test_a_job_and_a_batch_are_submitted_and_give_their_results(page):
    go(page, "Jobs")
    press(page, "Submit a job")
    page.get_by_label("Type").select_option("embedding")
    press(page, "Submit")
    expect(page.locator("dialog pre")).to_contain_text('"embeddings"')
    press(page, "Close")

    line = {"custom_id": "one", "method": "POST", "url": "/v1/embeddings"}
    good = "\ufeff\r\n" + json.dumps(line | {"body": {"model": "owner/embedding", "input": "aab"}})
    go(page, "Jobs", "Batches")
    for text, shown in (("{", "Line 1: "), (good, "1 of 1 done")):
        press(page, "Upload a batch")
        page.get_by_label("File").set_input_files(
            {"name": "a.jsonl", "mimeType": "text/plain", "buffer": text.encode()}
        )
        press(page, "Upload")
        expect(page.get_by_role("article").first).to_contain_text(shown)
    with page.expect_download() as saved:
        press(page, "Results")
    assert json.loads(saved.value.path().read_text())["response"]["body"]["data"][0]["embedding"] == [2, 1]


def test_every_page_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    for name in PAGES:
        go(page, name)
        expect(page.locator("main > [aria-busy]")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], name
    page.set_viewport_size(DESKTOP)


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    light, dark = "rgb(246, 247, 248)", "rgb(14, 19, 23)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    press(page, "Switch theme")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_browser_lets_no_string_become_markup(page):
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = 'a'")
    page.reload()  # by when the browser has logged it
    page.faults.clear()


def test_a_page_of_another_origin_can_do_nothing_as_the_admin(page, it):
    class Elsewhere(MockServer):
        def answer(self, exchange):
            exchange.reply({})

    forge = """async ([url, key]) => {
        const options = { method: "POST", body: "{}", credentials: "include" };
        await fetch(`${url}/keys`, { ...options, mode: "no-cors" });
        const headers = { Authorization: `Bearer ${key}` };
        return fetch(`${url}/console/session`, { ...options, headers }).then(() => "sent", () => "barred");
    }"""
    before = it.server.admin.get("/api/v1/audit").json()
    with Elsewhere() as elsewhere, page.context.new_page() as other:
        other.goto(elsewhere.url)
        assert other.evaluate(forge, [f"{it.server.root}/api/v1", it.server.key]) == "barred"
    assert it.server.admin.get("/api/v1/audit").json() == before


def test_a_session_outlasts_a_restart_and_the_printed_link_signs_in_once(page, it):
    go(page, "Pool")
    expect(card(page, "studio")).to_be_visible()
    it.server.kill()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    it.server.restart()
    expect(page.get_by_role("alert")).to_have_count(0)

    link = re.search(r"^Console: (\S+)", it.server.stdout, re.M)[1]
    press(page, "Sign out")
    expect(page.get_by_label("Admin key")).to_be_focused()
    page.goto(link)
    expect(card(page, "studio")).to_be_visible()
    assert page.url == f"{it.server.root}/#/pool"
    press(page, "Sign out")
    expect(page.get_by_label("Admin key")).to_be_focused()
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("That link has been used")
