from shoal.catalog.memory_cache import cached


def test_it_keeps_what_is_in_use_and_no_more_bytes_than_it_may():
    computed = []

    @cached(100_000, lambda result, *_: len(result))
    def content(name, size):
        computed.append(name)
        return bytes(size)

    for number in range(100):
        content("hot", 10_000)
        content(number, 10_000)
    assert computed.count("hot") == 1

    computed.clear()
    for number in reversed(range(100)):
        content(number, 10_000)
    assert len(computed) >= 90


def test_a_result_that_is_too_large_is_returned_and_drives_nothing_out():
    content = cached(100_000, lambda result, _: len(result))(bytes)
    content(10)
    assert len(content(1_000_000)) == 1_000_000
    content(10)
    assert content.miss_count == 2
