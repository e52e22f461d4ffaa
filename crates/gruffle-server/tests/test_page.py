"""The chat page in Chromium. Skipped if there is none on the PATH."""

import json
import shutil
import unittest

from harness import start
from playwright.sync_api import Page, expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKDOWN = (
    """## Title
**bold** `a<b` snake_case_name [good](https://example.test) [bad](javascript:alert(1))
<img src=x onerror=alert(1)> <script>alert(1)</script> ![picture](https://example.test/a.png)

3. three
   - nested

| a | b |
|---|---|
| 1 | 2 |

```rust
fn main() {} // """
    + "long " * 50
)

expect.set_options(timeout=60_000)


@unittest.skipUnless(CHROMIUM, "there is no Chromium on the PATH")
class ChatPage(unittest.TestCase):
    def open(self, *flags: str, **device: object) -> Page:
        url = start(self, *flags)[1]
        playwright = sync_playwright().start()
        self.addCleanup(playwright.stop)
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(**device)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        self.addCleanup(self.assertEqual, faults, [])
        page.goto(url)
        return page

    def configure(self, page: Page, values: dict[str, str]) -> None:
        page.get_by_role("button", name="Settings").click()
        for label, value in values.items():
            page.get_by_label(label).fill(value)
        page.get_by_role("button", name="Done").click()

    def send(self, page: Page, text: str) -> None:
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    def test_settings_stop_and_regenerate(self) -> None:
        page = self.open("--api-key", "secret", "-c", "100000")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        self.configure(page, {"API key": "secret", "System prompt": "Be brief.", "Temperature": "0"})
        expect(page.locator("#model")).to_have_text("tiny.gguf")

        def without_end(body: dict[str, object]) -> str:
            return json.dumps(body | {"logit_bias": {"100": 100}})

        page.route(
            "**/completions",
            lambda route: route.continue_(post_data=without_end(route.request.post_data_json)),
        )
        self.send(page, "Hi")
        expect(page.locator(".assistant")).to_contain_text("aaa")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant small")).to_contain_text("tokens/s · stopped")

        self.configure(page, {"Most tokens": "2"})
        with page.expect_request("**/completions") as sent:
            page.get_by_role("button", name="Regenerate").click()
        body = sent.value.post_data_json
        self.assertEqual(
            ([turn["content"] for turn in body["messages"]], body["temperature"]), (["Be brief.", "Hi"], 0)
        )
        expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
        page.reload()
        expect(page.locator(".assistant p")).to_have_text("aa")
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)

    def test_markdown_on_a_phone_with_html_as_text(self) -> None:
        page = self.open(viewport={"width": 360, "height": 640}, is_mobile=True, color_scheme="dark")
        chunk = json.dumps({"choices": [{"delta": {"content": MARKDOWN}}]})
        page.route("**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
        self.send(page, "<b>Hi</b>")
        answer = page.locator(".assistant")
        for selector, texts in {
            "h2": ["Title"],
            "strong": ["bold"],
            "p code": ["a<b"],
            "a": ["good", "picture"],
            "ol[start='3'] ul li": ["nested"],
            "td": ["1", "2"],
            "figcaption span": ["rust"],
            "img, script, em": [],
        }.items():
            expect(answer.locator(selector)).to_have_text(texts)
        expect(answer).to_contain_text("<script>alert(1)</script>")
        expect(page.locator(".user")).to_have_text("<b>Hi</b>")
        expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 28)")
        self.assertEqual(page.evaluate("document.querySelector('main').scrollWidth"), 360)
