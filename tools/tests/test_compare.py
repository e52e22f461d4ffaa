"""Run with `python3 -m unittest discover -s tools/tests -t tools`."""

import unittest
from xml.etree import ElementTree

from compare import best_samples, groups, size_flags
from compare_report import COLOURS, CUBLAS, GRUFFLE, STOCK, Results, Test, chart, table


def results() -> Results:
    prompt, generation = Test.parse("pp512"), Test.parse("tg128")
    found = Results(date="today", gruffle="gruffle 1", llama_cpp="b2", hardware="A <GPU>")
    found.add("m", GRUFFLE, {generation: [50.0], prompt: [1.0, 3000.0, 3001.0]})
    found.add("m", STOCK, {generation: [100.0], prompt: [1000.0]})
    found.add("m", CUBLAS, {prompt: [1500.0]})
    return found


class Comparing(unittest.TestCase):
    def test_names_stand_for_tests(self) -> None:
        self.assertEqual(Test.parse("tg128x8@512"), Test(prompt=0, generated=128, sequences=8, depth=512))
        for name in ["pp512", "pp1@3", "tg128", "tg128x8@512"]:
            self.assertEqual(str(Test.parse(name)), name)
        for name in ["pp0", "pp512x2@1", "tg128x8", "512"]:
            self.assertRaises(ValueError, Test.parse, name)

    def test_a_call_covers_one_depth(self) -> None:
        calls = groups(map(Test.parse, ["tg8x2@5", "pp16", "tg8@5", "tg8", "tg8x4@5", "pp4"]))
        self.assertEqual([len(call) for call in calls], [3, 1, 2])
        self.assertEqual(size_flags(calls[0]), ["-p", "4,16", "-n", "8", "-d", 0])

    def test_the_setting_with_the_best_median_counts(self) -> None:
        speeds = [[1, 2, 99], [3, 4, 5], [3, 3, 3]]
        rows = [{"n_prompt": 7, "n_gen": 0, "n_depth": 0, "samples_ts": samples} for samples in speeds]
        self.assertEqual(best_samples(rows), {Test.parse("pp7"): [3, 4, 5]})

    def test_the_table_of_saved_results_holds_medians_and_ratios(self) -> None:
        lines = table(Results.from_json(results().to_json().encode())).splitlines()
        self.assertEqual(lines[2], "| pp512 | m | 3,000 | 1,000 | 1,500 | 3.00 | 2.00 |")
        self.assertEqual(lines[3], "| tg128 | m | 50.0 | 100 |  | 0.50 |  |")

    def test_bars_are_to_scale(self) -> None:
        shapes = ElementTree.fromstring(chart(results()))
        for engine, expected in [(GRUFFLE, [190, 95]), (STOCK, [63.3, 190]), (CUBLAS, [95])]:
            _legend, *bars = (shape for shape in shapes if shape.get("fill") == COLOURS[engine])
            self.assertEqual([float(bar.attrib["width"]) for bar in bars], expected)
