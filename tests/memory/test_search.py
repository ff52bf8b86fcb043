import gc
import random
import threading
import unicodedata
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from loom.codec import Log
from loom.memory._search.index import Index, index_of
from loom.memory._search.words import Match, WordSearch, search_words
from loom.message import Assistant, Thinking, ToolCall, User

WORDS = "red green router refund order PX-7003 PX-70031 4471 44710 main.py 住所 the".split()  # noqa: SIM905


def log_of(*texts):
    return Log(map(User, texts))


def found(messages, query, limit=10):
    return [match.position for match in search_words(messages, query, limit)]


def chatter(count, seed=0):
    rng = random.Random(seed)
    return [User(" ".join(rng.choices(WORDS, k=rng.randint(0, 5)))) for _ in range(count)]


@pytest.fixture
def indexed(monkeypatch):
    """The thread in which each message was indexed."""
    threads, add = [], Index.add

    def spy(index, message):
        threads.append(threading.current_thread())
        add(index, message)

    monkeypatch.setattr(Index, "add", spy)
    return threads


@pytest.mark.parametrize(
    ("said", "noise", "queries"),
    [
        ("I have a dual-band router", "It is sunny", ["routers", "Which router do I have?"]),
        ("我的收货地址是北京市朝阳区", "今天天气很好", ["用户的收货地址", "我的地址", "京"]),
        ("配送先の住所は東京都港区です", "今日はいい天気ですね", ["配送先住所", "ユーザーの住所"]),
        ("제 배송지는 서울입니다", "오늘 날씨가 좋네요", ["배송지가 어디예요", "서울"]),
        ("ที่อยู่จัดส่งของฉันคือ ถนนสุขุมวิท", "ฉันอยากไปเที่ยวที่ทะเลกับเพื่อนของฉัน", ["ที่อยู่ของฉัน"]),
        ("मेरा पता गांधी मार्ग है", "आज मौसम अच्छा है", ["मेरा पता", "गांधी"]),
        ("عنواني هو شارع أحمد ٨٨", "الطقس جميل اليوم", ["العنوان", "احمد", "88"]),
        (unicodedata.normalize("NFD", "Tôi tên là Nguyễn"), "xin chao", ["Nguyễn", "nguyen"]),
        (r"open C:\Users\bob\notes.txt", "x", [r"C:\Users\bob\notes.txt", "notes.txt"]),
        ("fixed in 9f2c41d7e0ab", "fixed in", ["9f2c41d", "commit 9f2c41d"]),
        ("authentication failed", "x", ["auth"]),
        ("it shipped 🎉 a => b", "x", ["🎉", "=>"]),
    ],
)
def test_a_message_is_found_in_any_script_and_by_part_of_a_term(said, noise, queries):
    log = log_of(said, *(f"{noise} {n}" for n in range(100, 200)))
    for query in queries:
        assert found(log, query)[:1] == [0], query


def test_arguments_are_searched_and_thinking_is_not():
    call = ToolCall("c", "write", {"text": "first\nPX-7003"})
    log = Log([Assistant([Thinking("a secret"), call])])
    assert found(log, "PX-7003") == [0]
    assert found(log, "secret") == []


def test_nothing_to_search_finds_nothing():
    log = log_of("", "hello")
    assert found(log, "") == found(log, " ") == found(log, "zebra") == found(log, "hello", 0) == []
    assert found(Log(), "hello") == found(log_of(""), "hello") == []


def test_an_answer_is_lifted_by_the_question_before_it():
    log = log_of("What is your dog called?", "His name is Rex", *["hm"] * 5, "Its name is Elm")
    ranked = found(log, "dog name")
    assert ranked.index(1) < ranked.index(7)
    assert 2 not in ranked


@pytest.mark.parametrize("query", ["PX-7003", "what happened to order PX-7003?"])
def test_the_holder_of_an_identifier_comes_before_a_cluster_of_near_misses(query):
    near_misses = ["what happened to order PX-1 at 7003"] * 5
    log = log_of("PX-7003 " + "filler " * 200, *["hm"] * 50, *near_misses)
    assert found(log, query)[0] == 0


def test_the_exact_phrase_comes_first_and_then_the_newest():
    log = log_of("Paris to Rome", "", "", "Rome to Paris", "", "", "Rome to Paris")
    assert found(log, "paris to rome") == [0, 6, 3]


def test_strength_is_the_share_of_the_querys_weight():
    log = log_of("red router", "", "", "green kettle", *["the"] * 20)
    assert search_words(log, "red routers", 1) == [Match(0, 1.0)]
    assert search_words(log, "red kettle", 2) == [Match(3, 0.5), Match(0, 0.5)]
    assert search_words(log, "the red router", 1)[0].strength > 0.95
    assert search_words(log, "a red zebra crossing", 1)[0].strength < 0.3


def test_common_terms_still_count_in_a_long_log():
    log = log_of("red green router", *["red green", "red router", "green router"] * 6_000)
    log = log.extended([User("router, green and red")])
    assert search_words(log, "green red router", 1) == [Match(len(log) - 1, 1.0)]
    assert (
        search_words(log.extended([User("rare red green")]), "green red rare", 1)[0].strength == 1
    )


def test_a_long_query_finds_the_message_that_it_repeats():
    texts = [" ".join(f"w{n}x{k}" for k in range(150)) for n in range(100)]
    assert search_words(log_of(*texts), texts[40], 1) == [Match(40, 1.0)]
    assert set(found(log_of(*texts, "other"), " ".join(texts), 5)) < set(range(100))


@pytest.mark.parametrize("seed", range(5))
def test_the_index_of_a_longer_or_forked_log_changes_no_result(seed):
    rng = random.Random(seed)
    logs = [Log()]
    for step in range(30):
        parent = logs[-1] if rng.random() < 0.8 else rng.choice(logs)
        logs.append(parent.extended(chatter(2, seed=100 * seed + step)))
    for log in rng.choices(logs, k=100):
        query = " ".join(rng.choices([*WORDS, "700", "rout"], k=rng.randint(1, 3)))
        assert search_words(log, query, 5) == search_words(list(log), query, 5)


def test_threads_that_share_an_index_get_their_own_results():
    logs = [Log()]
    for step in range(16):
        logs.append(logs[-1].extended(chatter(100, seed=step)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda log: search_words(log, "red 4471", 5), logs[::-1]))
    assert results == [search_words(list(log), "red 4471", 5) for log in logs[::-1]]


def test_each_message_is_indexed_once(indexed):
    log = Log()
    for message in chatter(50):
        log = log.extended([message])
        search_words(log, "router", 5)
    assert len(indexed) == 50


def test_an_index_goes_with_its_log():
    log = log_of("red")
    search_words(log, "red", 1)
    index = weakref.ref(index_of(log))
    assert len(index()) == 1
    del log
    gc.collect()
    assert index() is None


@pytest.mark.parametrize(
    ("messages", "inline"),
    [(chatter(20), True), (chatter(3_000), False), ([User("red " * 10_000)], False)],
)
async def test_only_small_jobs_run_on_the_event_loop(messages, inline, indexed):
    matches = await WordSearch().search(Log(messages), "red router", 5)
    assert {thread is threading.current_thread() for thread in indexed} == {inline}
    assert matches == search_words(messages, "red router", 5) != []


async def test_a_cancelled_search_stops_and_the_next_one_carries_on(indexed):
    log = Log(chatter(30_000))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(WordSearch().search, log, "red", 5)
        while not indexed:  # noqa: ASYNC110
            await anyio.sleep(0.001)
        tasks.cancel_scope.cancel()
    assert len(indexed) < len(log)
    assert await WordSearch().search(log, "red", 5)
    assert len(indexed) == len(log)


def test_the_start_of_a_path_finds_the_message_that_holds_it():
    log = log_of("src/app/main.py " + "filler " * 50, *["src/app/util.py"] * 5)
    assert found(log, "src/app/m")[0] == 0
