#!/usr/bin/env python3
"""Puts an OpenAI-style server of your own under load, and prints what it measured as JSON.

    tools/load.py speed http://127.0.0.1:8080 --clients 64 --prompt 512 --generate 128
    tools/load.py turn http://127.0.0.1:8080 --prompt 8000
    tools/load.py soak http://127.0.0.1:8080 --clients 80 --seconds 600

speed  Each client sends distinct prompts of random tokens, one after another, and streams their answers.
turn   The time to the first token of each next turn of one long chat.
soak   Mixes good requests, bad ones and disconnects. Fails on a 5xx, on a lost or crossed answer, and on a
       page of the cache that is not returned. It needs gruffle, for its grammars and metrics.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import sys
import time
import urllib.parse
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

Json = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE_SECONDS = 600
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Streamed(NamedTuple):
    first_token_ms: float
    text: str
    usage: Json


class Server:
    def __init__(self, url: str) -> None:
        self.url = urllib.parse.urlsplit(url)
        if self.url.scheme != "http":
            raise ValueError(f"{url} does not start with http://")

    @contextlib.contextmanager
    def call(self, path: str, body: Json | bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        """Leaving the block closes the connection, whatever is left to read."""
        with contextlib.closing(
            http.client.HTTPConnection(self.url.netloc, timeout=PATIENCE_SECONDS)
        ) as link:
            key = os.environ.get("GRUFFLE_API_KEY", "none").split(",")[0]
            headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            link.request("GET" if data is None else "POST", path, data, headers)
            with link.getresponse() as response:
                yield response

    def stream(self, path: str, body: Json) -> Streamed:
        start = time.perf_counter()
        with self.call(path, body | STREAMED) as response:
            return read_stream(response, start)

    def metric(self, name: str) -> float:
        with self.call("/metrics") as response:
            (value,) = re.findall(rf"^gruffle_{name} (\S+)$", response.read().decode(), re.MULTILINE)
        return float(value)


def chunks(response: http.client.HTTPResponse) -> Iterator[Json]:
    if response.status != 200:
        raise ValueError(f"status {response.status}: {response.read().decode()}")
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line[len("data: ") :])
            if "error" in chunk:
                raise ValueError(chunk["error"]["message"])
            yield chunk
    raise ValueError("a stream ended early")


def read_stream(response: http.client.HTTPResponse, start: float) -> Streamed:
    first, text, usage = 0.0, "", Json()
    for chunk in chunks(response):
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            # A chat's first chunk only names the role, and is sent before any work is done.
            if not first and "role" not in choice.get("delta", {}):
                first = time.perf_counter()
    return Streamed(1e3 * (first - start), text, usage)


def speed(server: Server, args: argparse.Namespace) -> Json:
    def client(count: int) -> list[Streamed]:
        prompts = [[random.randrange(3, 300) for _ in range(args.prompt)] for _ in range(count)]
        settings = {"max_tokens": args.generate, "ignore_eos": True}
        return [server.stream(COMPLETIONS, {"prompt": prompt, **settings}) for prompt in prompts]

    with ThreadPoolExecutor(args.clients) as pool:
        list(pool.map(client, [1] * args.clients))  # warms up
        start = time.perf_counter()
        answers = [answer for each in pool.map(client, [args.requests] * args.clients) for answer in each]
        seconds = time.perf_counter() - start
    return {
        "requests": len(answers),
        "seconds": seconds,
        "generated_per_second": sum(answer.usage["completion_tokens"] for answer in answers) / seconds,
        "median_first_token_ms": median(answer.first_token_ms for answer in answers),
    }


def turn(server: Server, args: argparse.Namespace) -> Json:
    def words(count: int) -> str:
        return " ".join(random.choices(["red", "green", "blue", "black", "white"], k=count))

    with server.call("/tokenize", {"content": words(1000)}) as response:
        words_per_token = 1000 / len(json.load(response)["tokens"])
    messages, answers = [], []
    for tokens in [args.prompt] + [8] * args.requests:
        messages.append({"role": "user", "content": words(max(1, int(tokens * words_per_token)))})
        answers.append(server.stream(CHAT, {"messages": messages, "max_tokens": 4, "ignore_eos": True}))
        messages.append({"role": "assistant", "content": answers[-1].text})
    return {
        "prompt_tokens": answers[-1].usage["prompt_tokens"],
        "first_turn_ms": answers[0].first_token_ms,
        "median_next_turn_ms": median(answer.first_token_ms for answer in answers[1:]),
    }


def soak_once(server: Server, args: argparse.Namespace) -> str:
    """Makes one request of a random kind, and returns the kind. A wrong result is a ValueError."""
    kind = random.choice(["whole", "streamed", "dictated", "abandoned", "broken", "overlong"])
    # Few beginnings, so that sequences share pages.
    prompt = [random.randrange(3, 7)] * random.randint(1, args.prompt) + [random.randrange(3, 300)]
    count, secret = random.randint(1, args.generate), f"{random.getrandbits(32):x}"
    free = {"prompt": prompt, "max_tokens": count, "ignore_eos": True}
    bodies: dict[str, Json | bytes] = {
        "whole": free,
        "dictated": {"prompt": prompt, "max_tokens": 20, "grammar": f'start: "{secret}"', **STREAMED},
        "broken": json.dumps(free).encode()[: random.randrange(20)],
        "overlong": {"prompt": [3] * (args.context + 1)},
    }
    with server.call(COMPLETIONS, bodies.get(kind, free | STREAMED)) as response:
        if response.status == 429:
            time.sleep(0.1)
            return "turned away"
        if response.status != (400 if kind in ("broken", "overlong") else 200):
            raise ValueError(f"{kind} got status {response.status}")
        if kind == "abandoned":
            list(zip(range(random.randrange(count)), chunks(response), strict=False))
        elif kind == "dictated" and (text := read_stream(response, 0).text) != secret:
            raise ValueError(f"{text!r} came in place of {secret!r}")
        elif kind in ("whole", "streamed"):
            usage = json.load(response)["usage"] if kind == "whole" else read_stream(response, 0).usage
            if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), count):
                raise ValueError(f"{usage} does not answer {len(prompt)} tokens with {count}")
    return kind


def soak(server: Server, args: argparse.Namespace) -> Json:
    with server.call("/props") as response:
        args.context = json.load(response)["default_generation_settings"]["n_ctx"]
    end = time.monotonic() + args.seconds

    def client(_: int) -> Counter[str]:
        kinds = Counter[str]()
        while time.monotonic() < end:
            kinds[soak_once(server, args)] += 1
        return kinds

    with ThreadPoolExecutor(args.clients) as pool:
        kinds = sum(pool.map(client, range(args.clients)), Counter[str]())
    for _ in range(600):
        if not (held := server.metric("held_cache_pages") + server.metric("waiting_sequences")):
            return dict(kinds)
        time.sleep(0.1)
    raise ValueError(f"{held:.0f} pages and waiting sequences are left")


def main() -> None:
    modes = {mode.__name__: mode for mode in (speed, turn, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("url", help="the server; its key, if it has one, is in GRUFFLE_API_KEY")
    for name, default, meaning in [
        ("--clients", 64, "clients at once"),
        ("--prompt", 512, "tokens in a prompt; in a soak, the most"),
        ("--generate", 128, "tokens in an answer; in a soak, the most"),
        ("--requests", 4, "timed requests of each client"),
        ("--seconds", 600, "the length of a soak"),
    ]:
        parser.add_argument(name, type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    args = parser.parse_args()
    if min(args.clients, args.prompt, args.generate, args.requests, args.seconds) < 1:
        parser.error("every number must be at least 1")
    try:
        print(json.dumps(modes[args.mode](Server(args.url), args), indent=1))
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
