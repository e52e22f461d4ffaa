"""Ctrl-C, closing, forking and leaving the interpreter."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import unittest

import gruffle
from support import COMMAND, load, tiny_file

# A reply with these would take hours.
LONG_CONTEXT = {"context": 10**6, "sequences": 1}
ENDLESS = {"ignore_end_tokens": True}

# A shell starts a background job with this signal ignored, which the programs that it starts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Lifetime(unittest.TestCase):
    def setUp(self) -> None:
        with self.assertLogs("gruffle"):
            self.engine = load(**LONG_CONTEXT)
        self.addCleanup(self.engine.close)

    def assert_is_free(self) -> None:
        """The engine has one sequence, which a long request gets only if no other holds it."""
        self.assertEqual(len(self.engine.complete("a", max_tokens=100, **ENDLESS).tokens), 100)

    def test_ctrl_c_stops_an_answer_and_other_threads_run_meanwhile(self) -> None:
        # An interactive interpreter keeps its last traceback, and with it the call's frames.
        kept = []
        for call in [
            lambda: self.engine.complete("a", **ENDLESS),
            lambda: self.engine.complete([5] * 900_000),
            lambda: self.engine.complete_batch(["a", [5] * 900_000], max_tokens=1),
        ]:
            threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
            try:
                call()
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)
            self.assert_is_free()
        self.assertEqual([it and len(it.tokens) for it in kept[2].results], [1, None])

    def test_async_code_reads_a_stream_and_a_cancelled_task_ends_it(self) -> None:
        async def count(stream: gruffle.Stream) -> int:
            return len([update async for update in stream])

        self.assertEqual(
            asyncio.run(count(self.engine.complete("a", stream=True, max_tokens=9, **ENDLESS))), 9
        )
        stream = self.engine.complete([5] * 900_000, stream=True)
        self.assertRaises(asyncio.TimeoutError, asyncio.run, asyncio.wait_for(count(stream), 0.2))
        self.assertRaisesRegex(gruffle.Error, "stream was closed", stream.reply)
        self.assert_is_free()

    def test_what_came_before_the_engine_closed_can_be_read(self) -> None:
        with self.assertLogs("gruffle"), load(**LONG_CONTEXT | {"sequences": 2}) as engine:
            stream = engine.complete("a", stream=True, **ENDLESS)
            engine.complete("b", max_tokens=3, **ENDLESS)
        self.assertIsNotNone(next(stream).token)
        self.assertRaisesRegex(gruffle.Error, "engine is closed", stream.reply)

    def test_a_closed_stream_or_engine_says_so(self) -> None:
        with self.engine.complete("a", stream=True, **ENDLESS) as stream:
            next(stream)
        self.assertRaisesRegex(gruffle.Error, "stream was closed", stream.reply)
        stream = self.engine.complete("a", stream=True, **ENDLESS)
        self.engine.close()
        self.assertRaisesRegex(gruffle.Error, "engine is closed", stream.reply)
        self.assertRaisesRegex(gruffle.Error, "engine is closed", self.engine.complete, "a")

    def test_a_stream_keeps_its_engine_alive(self) -> None:
        self.assertEqual(len(load().complete("a", stream=True, max_tokens=50, **ENDLESS).reply().tokens), 50)

    @unittest.skipUnless(hasattr(os, "fork"), "this system cannot fork")
    def test_a_forked_child_gets_an_error_and_an_open_stream_lets_python_end(self) -> None:
        script = f"""
import gruffle, os, sys
engine = gruffle.Engine(sys.argv[1], device="cpu", **{LONG_CONTEXT})
stream = engine.complete("a", stream=True, **{ENDLESS})
next(stream)
if os.fork() == 0:
    for call in lambda: engine.complete("a"), lambda: gruffle.Engine(sys.argv[1]):
        try:
            call()
        except gruffle.Error as error:
            print(error)
else:
    os.wait()
"""
        done = subprocess.run(
            [sys.executable, "-c", script, tiny_file()], capture_output=True, check=False, timeout=100
        )
        self.assertEqual((done.returncode, done.stdout.count(b"spawn")), (0, 2), done.stderr)


class Command(unittest.TestCase):
    def test_it_has_the_programs_version_and_exit_codes(self) -> None:
        self.assertEqual(
            subprocess.check_output([COMMAND, "--version"]).split()[1].decode(), gruffle.__version__
        )
        codes = [
            subprocess.run([COMMAND, *it], capture_output=True, check=False).returncode
            for it in (["run", "no.gguf"], ["no"])
        ]
        self.assertEqual(codes, [1, 2])

    def test_a_pattern_may_have_word_boundaries(self) -> None:
        """The Rust tests cannot tell, since their dependencies add features to the regex library."""
        words = ["run", tiny_file(), "--device", "cpu", "-p", "a", "-n", "1", "-ot", r"\bexps\b=CPU"]
        done = subprocess.run([COMMAND, *words], stdin=subprocess.DEVNULL, capture_output=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_ctrl_c_ends_it(self) -> None:
        words = [
            COMMAND,
            "-q",
            "run",
            tiny_file(),
            "--device",
            "cpu",
            "-c",
            "1000000",
            "-p",
            "a",
            "--ignore-eos",
        ]
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as program:
            program.stdout.read(20)
            program.send_signal(signal.SIGINT)
            self.assertNotIn(b"Traceback", program.communicate(timeout=100)[1])
        self.assertEqual(program.returncode, -signal.SIGINT)
