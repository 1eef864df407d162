"""Searches made-up ads in English and Chinese, and joins what they have cost. It needs the extra `search`."""

import random
import tempfile

import pyarrow as pa

import shoal

ENGLISH = ["red|blue|light|warm|cheap", "running|hiking|office|winter", "shoes|jacket|socks|bag", "on sale|for kids|"]
CHINESE = ["红色|蓝色|轻便|保暖|特价", "跑步|登山|办公|冬季", "运动鞋|外套|袜子|背包", "限时优惠|儿童款|"]
AD_COUNT = 20_000

TABLES = """
CREATE TABLE ads (account_id BIGINT, id BIGINT, title STRING, title_zh STRING,
    INDEX words (title) USING INVERTED PROPERTIES ("parser" = "english"),
    INDEX words_zh (title_zh) USING INVERTED PROPERTIES ("parser" = "chinese"))
UNIQUE KEY(account_id, id) DISTRIBUTED BY HASH(account_id) BUCKETS 4 PROPERTIES ("colocate_with" = "accounts");

CREATE TABLE results (account_id BIGINT, id BIGINT, cost DECIMAL(12, 2) SUM)
AGGREGATE KEY(account_id, id) DISTRIBUTED BY HASH(account_id) BUCKETS 4 PROPERTIES ("colocate_with" = "accounts")
"""
COST_OF_MATCHES = """
SELECT count(*) AS ads, sum(cost) AS cost FROM ads JOIN results USING (account_id, id) WHERE {} MATCH_PHRASE ?
"""
BEST_OF_AN_ACCOUNT = """
SELECT title_zh, round(score(), 2) AS relevance, cost FROM ads JOIN results USING (account_id, id)
WHERE account_id = ? AND title_zh MATCH_ANY ? ORDER BY relevance DESC, cost DESC LIMIT 3
"""


def ad(number: int, rng: random.Random) -> dict[str, object]:
    choices = [
        rng.choice(list(zip(*(each.split("|") for each in both), strict=True)))
        for both in zip(ENGLISH, CHINESE, strict=True)
    ]
    english, chinese = zip(*choices, strict=True)
    return {"account_id": number % 50, "id": number, "title": " ".join(english), "title_zh": "".join(chinese)}


def main() -> None:
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as folder, shoal.open(folder) as db:
        db.sql(TABLES)
        db.load("ads", pa.Table.from_pylist([ad(number, rng) for number in range(AD_COUNT)]))
        db.sql("INSERT INTO results SELECT account_id, id, id % 997 / 10 FROM ads")
        for column, phrase in (("title", "hiking jacket"), ("title_zh", "登山外套")):
            [found] = db.sql(COST_OF_MATCHES.format(column), [phrase]).to_pylist()
            print(f"{phrase}: {found['ads']} ads, which cost {found['cost']}")
        for row in db.sql(BEST_OF_AN_ACCOUNT, [7, "保暖的冬季袜子"]).to_pylist():
            print(*row.values())


if __name__ == "__main__":
    main()
