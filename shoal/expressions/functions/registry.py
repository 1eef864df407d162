"""Doris's functions whose meaning is a line of DuckDB's SQL. Those that need more are in calls.py.

Each line has the names, the arguments, the result and the SQL. Arguments are converted by their letter: t to text,
n to a number, f to a float, i to an integer, d to a date or time, s to a time, b to a boolean, a not at all, and u to
what all the u have in common. A star repeats the one before it. The result is a kind's name, or 0 for the first
argument's kind. Without SQL, DuckDB's function of the same name is called.
"""

from collections import defaultdict
from typing import NamedTuple

_SUBSTRING = "CASE WHEN {1} = 0 OR -{1} > length({0}) THEN left({0}, 0) ELSE substring({0}, {1}%s) END"
_BOUNDED = "CASE WHEN %s > 16777216 THEN error('A function may make text of up to 16 MB.') ELSE %s END"
_JSON_VALUE = "CASE WHEN json_valid({0}) THEN json_extract_string({0}, {1}) END"
_TABLE = f"""
abs | n | 0 |
sign | n | integer |
ceil ceiling dceil | n | whole | ceil({{0}})
floor dfloor | n | whole | floor({{0}})
sqrt dsqrt | f | float | CASE WHEN {{0}} >= 0 THEN sqrt({{0}}) END
ln log dlog1 | f | float | CASE WHEN {{0}} > 0 THEN ln({{0}}) END
log | ff | float | CASE WHEN {{0}} > 0 AND {{0}} <> 1 AND {{1}} > 0 THEN ln({{1}}) / ln({{0}}) END
log2 | f | float | CASE WHEN {{0}} > 0 THEN log2({{0}}) END
log10 dlog10 | f | float | CASE WHEN {{0}} > 0 THEN log10({{0}}) END
asin | f | float | CASE WHEN abs({{0}}) <= 1 THEN asin({{0}}) END
acos | f | float | CASE WHEN abs({{0}}) <= 1 THEN acos({{0}}) END
exp sin cos tan atan cbrt degrees radians | f | float |
pow power dpow fpow | ff | float | pow({{0}}, {{1}})
atan2 | ff | float |
pi | | float |
e | | float | exp(1)
rand random | | float | random()
uuid | | text | CAST(uuid() AS VARCHAR)
positive | n | 0 | {{0}}
negative | n | 0 | -{{0}}
pmod | uu | 0 | ({{0}} % nullif({{1}}, 0) + {{1}}) % nullif({{1}}, 0)
bitand | ii | integer | {{0}} & {{1}}
bitor | ii | integer | {{0}} | {{1}}
bitxor | ii | integer | xor({{0}}, {{1}})
bitnot | i | integer | ~{{0}}
bin | i | text |

if | buu | common | CASE WHEN {{0}} THEN {{1}} ELSE {{2}} END
ifnull nvl | uu | common | coalesce({{*}})
coalesce | u* | common |
nullif | uu | common |
isnull | a | boolean | {{0}} IS NULL
null_or_empty | t | boolean | coalesce({{0}} = '', true)
not_null_or_empty | t | boolean | coalesce({{0}} <> '', false)

length octet_length | t | integer | strlen({{0}})
char_length character_length | t | integer | length({{0}})
bit_length | t | integer | 8 * strlen({{0}})
lower lcase | t | text | lower({{0}})
upper ucase | t | text | upper({{0}})
trim ltrim rtrim md5 | t | text |
ltrim | tt | text | regexp_replace({{0}}, '^(?:' || regexp_escape({{1}}) || ')+', '')
rtrim | tt | text | regexp_replace({{0}}, '(?:' || regexp_escape({{1}}) || ')+$', '')
trim | tt | text | regexp_replace({{0}}, '^(?:' || regexp_escape({{1}}) || ')+|(?:' || regexp_escape({{1}}) || ')+$', '', 'g')
reverse | a | 0 |
ascii | t | integer |
concat_ws | t* | text |
substring substr mid | ti | text | {_SUBSTRING % ""}
substring substr mid | tii | text | {_SUBSTRING % ", ({2} + abs({2})) // 2"}
left strleft | ti | text | left({{0}}, ({{1}} + abs({{1}})) // 2)
right strright | ti | text | CASE WHEN {{1}} < 0 THEN substring({{0}}, -{{1}}) ELSE right({{0}}, {{1}}) END
lpad | tit | text | CASE WHEN {{1}} >= 0 AND ({{2}} <> '' OR length({{0}}) >= {{1}}) THEN lpad({{0}}, {_BOUNDED % ("{1}", "{1}")}::INT, {{2}}) END
rpad | tit | text | CASE WHEN {{1}} >= 0 AND ({{2}} <> '' OR length({{0}}) >= {{1}}) THEN rpad({{0}}, {_BOUNDED % ("{1}", "{1}")}::INT, {{2}}) END
repeat | ti | text | repeat({{0}}, {_BOUNDED % ("{1} * strlen({0})", "{1}")})
space | i | text | repeat(' ', {_BOUNDED % ("{0}", "{0}")})
replace translate | ttt | text |
instr | tt | integer |
locate | tt | integer | instr({{1}}, {{0}})
locate | tti | integer | CASE WHEN {{2}} < 1 OR instr({{1}}[{{2}}:], {{0}}) = 0 THEN 0 ELSE instr({{1}}[{{2}}:], {{0}}) + {{2}} - 1 END
strcmp | tt | integer | CAST({{0}} > {{1}} AS INT) - CAST({{0}} < {{1}} AS INT)
starts_with ends_with | tt | boolean |
find_in_set | tt | integer | coalesce(list_position(string_split({{1}}, ','), {{0}}), 0 * strlen({{0}} || {{1}}))
split_part | tti | text | string_split({{0}}, {{1}})[nullif({{2}}, 0)]
split_by_string split | tt | other | CASE WHEN {{0}} = '' THEN [] ELSE string_split({{0}}, {{1}}) END
substring_index | tti | text | array_to_string(CASE WHEN {{2}} >= 0 THEN string_split({{0}}, {{1}})[:{{2}}] ELSE string_split({{0}}, {{1}})[{{2}}:] END, {{1}})
regexp rlike | tt | boolean | regexp_matches({{0}}, {{1}})
regexp_extract | tti | text | regexp_extract({{0}}, {{1}}, {{2}}::INT)
regexp_replace | ttt | text | regexp_replace({{0}}, {{1}}, {{2}}, 'g')
regexp_replace_one | ttt | text | regexp_replace({{0}}, {{1}}, {{2}})
hex | a | text |
field | u* | integer | coalesce(list_position([{{*}}][2:], {{0}}), 0)
money_format | f | text | printf('%,.2f', {{0}})
to_base64 | t | text | to_base64(encode({{0}}))
from_base64 | t | text | TRY(decode(from_base64({{0}})))
get_json_string json_extract_string jsonb_extract_string | tt | text | {_JSON_VALUE}
get_json_int get_json_bigint json_extract_int json_extract_bigint | tt | integer | TRY_CAST({_JSON_VALUE} AS BIGINT)
get_json_double json_extract_double | tt | float | TRY_CAST({_JSON_VALUE} AS DOUBLE)
json_extract jsonb_extract | tt | text | CASE WHEN json_valid({{0}}) THEN CAST(json_extract({{0}}, {{1}}) AS VARCHAR) END

array | a* | other | [{{*}}]
array | | other | []
size array_size cardinality | a | integer | len({{0}})
array_contains | aa | boolean | list_contains({{0}}, {{1}})
array_join | at | text | array_to_string({{0}}, {{1}})
array_sort | a | other | list_sort({{0}}, 'ASC', 'NULLS FIRST')
element_at | ai | other | {{0}}[{{1}}]

date to_date datev2 to_datev2 | d | date | CAST({{0}} AS DATE)
day_floor | s | datetime | CAST(date_trunc('day', {{0}}) AS TIMESTAMP)
hour_floor | s | datetime | date_trunc('hour', {{0}})
minute_floor | s | datetime | date_trunc('minute', {{0}})
timestamp | s | datetime | {{0}}
year quarter month day dayofmonth dayofyear | d | integer |
hour minute second | s | integer |
microsecond | s | integer | microsecond({{0}}) % 1000000
dayofweek | d | integer | dayofweek({{0}}) + 1
weekday | d | integer | isodow({{0}}) - 1
weekofyear | d | integer |
dayname monthname | d | text |
last_day | d | date |
to_monday | d | date | CAST(date_trunc('week', {{0}}) AS DATE)
to_days | d | integer | CAST({{0}} AS DATE) - DATE '1970-01-01' + 719528
from_days | i | date | DATE '1970-01-01' + CAST({{0}} - 719528 AS INT)
makedate | ii | date | CASE WHEN {{1}} > 0 THEN make_date({{0}}, 1, 1) + CAST({{1}} - 1 AS INT) END
datediff | dd | integer | CAST({{0}} AS DATE) - CAST({{1}} AS DATE)

explode | a | other | {{0}}
explode_outer | a | other | CASE WHEN len({{0}}) > 0 THEN {{0}} ELSE [NULL] END
explode_split | tt | text | string_split({{0}}, {{1}})
explode_split_outer | tt | text | coalesce(string_split({{0}}, {{1}}), [NULL])
explode_numbers | i | integer | range({{0}})
explode_numbers_outer | i | integer | CASE WHEN {{0}} > 0 THEN range({{0}}) ELSE [NULL] END

grouping grouping_id | a* | integer | grouping({{*}})
ab_hash | tt | float | shoal_position({{0}}, {{1}}) / 10000
ab_group | ttt | text | shoal_group({{0}}, {{1}}, {{2}}, 1::DOUBLE)
ab_group | tttf | text | shoal_group({{0}}, {{1}}, {{2}}, {{3}})
"""  # noqa: E501
# An aggregate's or a window function's SQL is the name of DuckDB's, since FILTER and OVER have to follow the call.
_AGGREGATE_TABLE = """
count | a* | integer |
count | | integer |
count_if | b | integer |
sum | n | 0 |
avg | n | float |
min max any_value | a | 0 |
any | a | 0 | any_value
min_by | aa | 0 | arg_min_null
max_by | aa | 0 | arg_max_null
variance var_pop variance_pop | f | float | var_pop
var_samp variance_samp | f | float | var_samp
stddev std stddev_pop | f | float | stddev_pop
stddev_samp median | f | float |
covar covar_pop | ff | float | covar_pop
covar_samp corr | ff | float |
percentile percentile_approx | ff | float | quantile_cont
percentile_array | fa | other | quantile_cont
avg_weighted | ff | float | weighted_avg
group_concat | tt | text | string_agg
group_bit_and | i | integer | bit_and
group_bit_or | i | integer | bit_or
group_bit_xor | i | integer | bit_xor
bool_and bool_or | b | boolean |
array_agg | a | other | list
"""
_WINDOW_TABLE = """
row_number rank dense_rank | | integer |
percent_rank cume_dist | | float |
ntile | i | integer |
first_value last_value lag lead | u | common |
lag lead nth_value | ui | common |
lag lead | uiu | common |
"""
UNITS = ("microsecond", "millisecond", "second", "minute", "hour", "day", "week", "month", "quarter", "year")
_SPECIAL_NAMES = """
    concat greatest least round truncate mod date_add date_sub adddate subdate add_months date_trunc date_format
    str_to_date unix_timestamp from_unixtime convert_tz now current_timestamp localtime localtimestamp utc_timestamp
    curdate current_date week yearweek database schema version user current_user connection_id
"""
SPECIAL = {*_SPECIAL_NAMES.split(), *(f"{unit}s_{verb}" for unit in UNITS for verb in ("add", "sub", "diff"))}
BITMAP_AGGREGATES = set(
    "bitmap_union bitmap_union_count bitmap_union_int bitmap_agg bitmap_intersect intersect_count".split()
)
SPECIAL_AGGREGATES = {  # each is another aggregate, perhaps with DISTINCT
    **dict.fromkeys(("ndv", "approx_count_distinct", "multi_distinct_count"), ("count", True)),
    "multi_distinct_sum": ("sum", True),
    "collect_list": ("array_agg", False),
    "collect_set": ("array_agg", True),
}


class Signature(NamedTuple):
    letters: str
    result: str
    sql: str

    def letters_for(self, count: int) -> str | None:
        if self.letters.endswith("*") and count >= len(self.letters) - 1:
            return self.letters[:-1].ljust(count, self.letters[-2])
        return self.letters if len(self.letters) == count and "*" not in self.letters else None


def _read(table: str) -> dict[str, list[Signature]]:
    signatures = defaultdict(list)
    for line in filter(None, table.splitlines()):
        names, letters, result, sql = map(str.strip, line.split("|", 3))
        for name in names.split():
            signatures[name].append(Signature(letters, result, sql))
    return dict(signatures)


SCALARS, AGGREGATE_SIGNATURES, WINDOWED = map(_read, (_TABLE, _AGGREGATE_TABLE, _WINDOW_TABLE))
AGGREGATES = AGGREGATE_SIGNATURES.keys() | SPECIAL_AGGREGATES.keys() | BITMAP_AGGREGATES


def is_known(name: str) -> bool:
    """HLL's functions count, so that they get a message of their own."""
    is_own = name in SCALARS or name in AGGREGATES or name in WINDOWED or name in SPECIAL
    return is_own or name in ("numbers", "dictionary") or "bitmap" in name or name.startswith("hll_")
