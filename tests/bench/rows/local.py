"""GET from the mapped arena, beside Redis and memcpy."""

from statistics import median

from model import MIB, Row, Samples, Setting, Target, alternate
from programs import BASELINES, Figures, figures, kvserver, redis


def short_get(setting: Setting) -> Samples:
    keys, seconds = setting.size((1_000_000, 1.5), (20_000, 0.2))
    rates: dict[str, list[float]] = {"rdmakv": [], "Redis": []}

    def median_us(side: str, result: Figures) -> float:
        rates[side].append(result["ops_per_s"])
        return result["p50_us"]

    with kvserver(memory="256M") as server, redis(setting) as peer:
        server.load(keys)
        peer.bench("load", keys)
        duration = round(seconds * 1000)
        samples = alternate(
            setting.runs(),
            lambda: median_us("rdmakv", server.gets(keys=keys, warmup=keys, duration=duration)),
            lambda: median_us("Redis", peer.bench("get", keys, seconds)),
        )
    samples.note = "GETs a second, with the generator, timing and checks: " + ", ".join(
        f"{side} {median(rate):,.0f}" for side, rate in rates.items()
    )
    return samples


def long_get(setting: Setting) -> Samples:
    size, keys, ops = 32 * MIB, 4, setting.size(60, 8)
    work = {"keys": keys, "value_size": size}
    with kvserver(memory="256M") as server:
        server.bench(**work, ops=0)
        return alternate(
            setting.runs(),
            lambda: size / server.gets(**work, ops=ops, warmup=16, register=True)["p50_us"],
            lambda: size / figures(BASELINES / "bare_copy", size, keys, ops)["p50_us"],
        )


ROWS = [
    Row(
        "local-get",
        "Local GET, 1 M keys, uniform, median",
        "µs",
        "Redis over a Unix socket",
        Target("speedup", "at least", 40),
        short_get,
    ),
    Row(
        "local-get-long",
        "Local 32 MiB GET, median",
        "MB/s",
        "`memcpy`",
        Target("ratio", "at least", 0.7),
        long_get,
    ),
]
