"""The log has a line for each request, and none of its text."""

import unittest

import openai
from harness import saying, start

SECRET = "swordfish"


class Log(unittest.TestCase):
    def test_each_request_has_a_line_without_its_text(self) -> None:
        server, address = start(self, "--api-key", "key")
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="key", max_retries=0)
        self.addCleanup(client.close)
        messages = [{"role": "user", "content": SECRET * 10}]

        def chat(**fields: object) -> object:
            return client.chat.completions.create(model="any", **{"messages": messages} | fields)

        def logged(pattern: str) -> None:
            line = next(line for line in server.stderr if line.startswith(("GET", "POST", "passed")))
            self.assertRegex(line, pattern)
            self.assertNotIn(SECRET, line)

        chat(extra_body=saying(SECRET))
        logged(
            r"^POST /v1/chat/completions 200 in [\d.]+ s: prompt \d+ tokens, 0 cached, \d+ tokens/s; answer \d+"
        )
        list(chat(stream=True, max_tokens=2, extra_body=saying(SECRET)))
        logged(r" 200 .* 64 cached, .* answer 2 tokens, [\d.]+ tokens/s, cut off")
        for fields, cause in [
            ({"messages": [{"content": SECRET}]}, "missing field `role`"),
            ({"messages": SECRET}, "messages: invalid type"),
            ({"messages": [{"role": SECRET, "content": ""}]}, "role: unknown variant"),
            ({"extra_body": {"grammar": f"start: {SECRET} ("}}, "grammar"),
            ({"extra_body": {"grammar": f"root ::= {SECRET}"}}, "grammar"),
        ]:
            self.assertRaises(openai.BadRequestError, chat, **fields)
            logged(f" 400 .*{cause}")
        self.assertRaises(openai.AuthenticationError, client.with_options(api_key=SECRET).models.list)
        logged("^GET /v1/models 401 .*API key")
        client.responses.create(
            model="any", input=SECRET, tools=[{"type": "web_search\n\x1b\u2028\u202e"}], max_output_tokens=1
        )
        logged(r"^passed over hosted tools: web_search\?{4}$")
