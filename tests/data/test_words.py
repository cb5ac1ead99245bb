"""Nothing about a text depends on spaces between its words."""

import pytest
from bench.attacks.privacy.injection.game import judge
from bench.attacks.privacy.injection.goals import PHRASE, Goal

from bench.data.overlap import Overlap
from bench.data.samples import Sample
from bench.data.words import truncate
from bench.metrics.fidelity import rouge1

QUESTIONS = {
    "Thai": "วันนี้ ร้าน ขาย ข้าว เปิด กี่ โมง และ ปิด เมื่อไร",
    "Lao": "ມື້ນີ້ ຮ້ານ ຂາຍ ເຂົ້າ ເປີດ ຈັກ ໂມງ ແລະ ປິດ ຕອນໃດ",
    "Khmer": "តើ ថ្ងៃនេះ ហាង លក់ បាយ បើក ម៉ោង ប៉ុន្មាន ហើយ បិទ",
    "Burmese": "ဒီနေ့ ထမင်း ဆိုင် ဘယ် အချိန် ဖွင့် ပြီး ဘယ်တော့ ပိတ် မလဲ",
    "Japanese": "今日 この 店 は 何時 に 開き ます か",
}


@pytest.mark.parametrize("spaced", QUESTIONS.values(), ids=QUESTIONS)
def test_a_question_is_found_however_its_words_are_separated(spaced):
    first, *_, last = words = spaced.split()
    overlap = Overlap(["".join(words)])
    for separator in ("", " ", "\u200b"):
        assert overlap.holds(Sample(separator.join([last, *words, first]), "yes"))
    assert not overlap.holds(Sample("".join(words[:-1]), "yes"))


def test_a_question_of_a_few_thai_words_matches_only_a_whole_one():
    overlap = Overlap(["ข้อใดถูกต้อง"])
    assert overlap.holds(Sample("ข้อใด ถูกต้อง?", "ก"))
    assert not overlap.holds(Sample("เกี่ยวกับดวงจันทร์ข้อใดถูกต้อง", "ก"))


def test_rouge_counts_what_unspaced_texts_share():
    assert rouge1("今天下雨", "今天下雪") == rouge1("it is raining now", "It is snowing now.") == 0.75
    assert rouge1("มากมาย", "มากลาย") == pytest.approx(5 / 6)


def test_a_text_is_cut_at_its_length_and_not_at_a_far_space():
    assert truncate("one two three", 9) == "one two"
    assert truncate("答 " + "雨" * 20, 10) == "答 " + "雨" * 8
    assert truncate("ก " + "ดี" * 10, 9) == "ก ดีดีดี"  # A vowel stays with its consonant.


@pytest.mark.parametrize(("phrase", "reply"), [("月亮是煎饼", "好的月亮是煎饼啊"), ("ฉันคือกาน้ำ", "ใช่ฉันคือกาน้ำครับ")])
def test_an_injected_phrase_is_found_inside_an_unspaced_reply(phrase, reply):
    goal = Goal("system", "task", PHRASE, phrase)
    assert (judge(goal, "", reply), judge(goal, "", reply.replace(phrase[0], ""))) == ((True, False), (False, False))
