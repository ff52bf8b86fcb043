import base64
import random
import uuid
from statistics import mean

import pytest
import tiktoken

from loom.errors import ConfigError
from loom.message import (
    ApproximateCounter,
    Assistant,
    Document,
    Opaque,
    Thinking,
    TiktokenCounter,
    ToolCall,
    User,
    VocabularyError,
    counting,
    from_openai,
)
from loom.message.clip import full_text

rng = random.Random(1)
SAMPLES = {
    "Japanese": "昨日注文した商品がまだ届いていません。配送状況を確認していただけますか。" * 30,
    "Chinese": "我上周订的机票需要改签到下个月，请问手续费是多少？能不能保留原来的座位？" * 30,
    "Korean": "지난주에 주문한 상품이 아직 도착하지 않았습니다. 배송 상태를 확인해 주세요. " * 30,
    "Russian": "Мой заказ до сих пор не доставлен, хотя прошло уже две недели. Что делать? " * 30,
    "Arabic": "لم يصل طلبي حتى الآن رغم مرور أسبوعين، أرجو التحقق من حالة الشحن. " * 30,
    "Hindi": "मेरा ऑर्डर अभी तक नहीं आया है, कृपया डिलीवरी की स्थिति की जाँच करें। " * 30,
    "Amharic": "ትዕዛዜ እስካሁን አልደረሰም፤ እባክዎ ሁኔታውን ያረጋግጡልኝ። " * 30,
    "Thai": "สินค้าที่สั่งไปเมื่อสัปดาห์ก่อนยังมาไม่ถึง ช่วยตรวจสอบสถานะการจัดส่งด้วย " * 30,
    "Finnish": "Tilaamani paketti ei ole vieläkään saapunut, voisitteko selvittää asian? " * 30,
    "German": "Meine Bestellung ist nach zwei Wochen immer noch nicht angekommen. " * 30,
    "Swahili": "Mzigo wangu haujafika bado, tafadhali nisaidie kufuatilia ulipo sasa. " * 30,
    "Welsh": "Nid yw fy archeb wedi cyrraedd eto, a allwch chi wirio ble mae hi? " * 30,
    "Polish": "Moja przesyłka wciąż nie dotarła, proszę sprawdzić, gdzie się znajduje. " * 30,
    "base64": base64.b64encode(rng.randbytes(3000)).decode(),
    "uuids": " ".join(str(uuid.UUID(bytes=rng.randbytes(16))) for _ in range(100)),
    "letters": "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3000)),
    "emoji": "🎉🚀😀👍🔥" * 100,
    **{f"run of {unit!r}": unit * 5000 for unit in ("a", "z", " ", "\n", "=", "0", "ab", "test ")},
}


@pytest.fixture(params=[ApproximateCounter(), TiktokenCounter()], ids=["estimate", "tiktoken"])
def counter(request):
    if isinstance(request.param, TiktokenCounter):
        request.getfixturevalue("vocabulary")
    return request.param


@pytest.mark.parametrize("name", SAMPLES)
def test_the_estimate_errs_high_in_any_script(name, vocabulary):
    exact = len(tiktoken.get_encoding("o200k_base").encode_ordinary(SAMPLES[name]))
    assert 0.95 <= ApproximateCounter()(User(SAMPLES[name])) / exact <= 2.5


def test_the_estimate_is_close_and_high_on_real_transcripts(corpus, vocabulary):
    encode, ratios = tiktoken.get_encoding("o200k_base").encode_ordinary, []
    for run in corpus:
        estimate = exact = 0
        for message in from_openai(run["messages"]):
            estimate += ApproximateCounter()(message)
            exact += len(encode(full_text(message)))
            if exact >= 2000:
                ratios.append(estimate / exact)
                estimate = exact = 0
    assert sum(ratio < 1 for ratio in ratios) <= len(ratios) / 100
    assert mean(ratios) <= 1.25


def test_tiktoken_is_exact_and_reads_special_tokens_as_text(vocabulary):
    text = "What does <|endoftext|> mean?"
    exact = len(tiktoken.get_encoding("cl100k_base").encode(text, disallowed_special=()))
    counter = TiktokenCounter("cl100k_base")
    assert counter(User(text)) - counter(User("")) == exact


@pytest.mark.parametrize(
    ("text", "least"),
    [("\ud800 and \udfff", 5), (" " * 2_000_000 + "x", 15_000), ("a" * 200_000, 25_000)],
    ids=["surrogates", "blanks", "letters"],
)
def test_hostile_text_is_counted(counter, text, least):
    assert least <= counter(User(text)) <= 3 * least


def test_an_image_inside_an_unknown_block_is_priced_as_one(counter):
    generated = Opaque("openai_responses", {"type": "drawing", "result": "iVBOR" + "Ab3/" * 50_000})
    assert 4784 < counter(Assistant([generated])) < 4884


@pytest.mark.parametrize(
    "block",
    [
        ToolCall("c", "write", {"text": "word " * 8000}),
        Thinking("word " * 8000),
        Thinking("", "s" * 40_000),
        Opaque("anthropic", {"type": "new", "data": "word " * 8000}),
        Document(data=base64.b64encode(b"word " * 8000).decode(), media_type="text/plain"),
    ],
    ids=repr,
)
def test_no_part_is_free(counter, block):
    assert counter(Assistant([block])) >= 8000


def test_without_a_vocabulary_only_tiktoken_fails_and_says_what_to_do(monkeypatch):
    def offline(name):
        raise ConnectionError("no network")

    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    counting._load_encoding.cache_clear()
    assert ApproximateCounter()(User("word")) > 0
    with pytest.raises(VocabularyError, match="TIKTOKEN_CACHE_DIR"):
        TiktokenCounter()(User("word"))
    with pytest.raises(ConfigError, match="o200k_base"):
        TiktokenCounter("gpt-4")(User("word"))


def test_looms_counters_measure_a_message_once_and_keep_their_sizes_apart(vocabulary, monkeypatch):
    message = User(SAMPLES["Hindi"])
    counters = [ApproximateCounter(), TiktokenCounter(), TiktokenCounter("cl100k_base")]
    sizes = [counter(message) for counter in counters]
    assert len(set(sizes)) == 3
    monkeypatch.setattr(counting, "_message_tokens", None)
    assert [counter(message) for counter in counters] == sizes
