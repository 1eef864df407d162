"""The names of Doris's functions, by family, from version 2.1 on.

One of these that the registry lacks is refused. It is never left to DuckDB, whose function of that name may differ.
"""

FAMILIES = {
    "Numbers": """
        abs acos acosh add asin asinh atan atan2 atanh bin bit_count bit_shift_left bit_shift_right bit_test
        bit_test_all bitand bitnot bitor bitxor cbrt ceil ceiling conv cos cosh cot csc dceil degrees dexp dfloor divide
        dlog1 dlog10 dpow dround dsqrt e even exp factorial floor fmod format_round fpow gcd int_divide interval isinf
        isnan lcm ln log log10 log2 mod money_format multiply negative normal_cdf pi pmod positive pow power radians
        rand random round round_bankers sec sign signbit sin sinh sqrt subtract tan tanh truncate uniform uuid_numeric
        width_bucket xor
    """,
    "Text": """
        append_trailing_char_if_absent ascii auto_partition_name bit_length char char_length character_length compress
        concat concat_ws convert_to count_substrings cut_to_first_significant_subdomain damerau_levenshtein_distance
        digital_masking domain domain_without_www elt ends_with export_set extract_url_parameter find_in_set
        first_significant_subdomain format format_number from_base64 hamming_distance hex initcap insert instr
        int_to_uuid is_uuid is_valid_utf8 lcase left length levenshtein like locate lower lpad ltrim ltrim_in make_set
        mask mask_first_n mask_last_n mid multi_match_any multi_search_all_positions ngram_search octet_length overlay
        parse_data_size parse_url position printf protocol quote random_bytes regexp regexp_count regexp_extract
        regexp_extract_all regexp_extract_all_array regexp_extract_or_null regexp_replace regexp_replace_one repeat
        replace replace_empty reverse right rlike rpad rtrim rtrim_in soundex space split split_by_char split_by_regexp
        split_by_string split_part starts_with strcmp strleft strright sub_replace substr substring substring_index
        to_base64 top_level_domain translate trim trim_in ucase uncompress unhex unhex_null unicode_normalize upper
        url_decode url_encode uuid uuid_to_int xpath_string
    """,
    "Bytes": """
        decode_as_varchar encode_as_bigint encode_as_int encode_as_largeint encode_as_smallint from_base64_binary
        from_binary from_hex sub_binary to_base64_binary to_binary to_hex
    """,
    "Dates and times": """
        add_months add_time adddate century convert_tz curdate current_date current_time current_timestamp curtime date
        date_add date_ceil date_floor date_format date_sub date_trunc datediff datev2 day day_ceil day_floor day_hour
        day_microsecond day_minute day_second dayname dayofmonth dayofweek dayofyear days_add days_diff days_sub
        from_days from_iso8601_date from_microsecond from_millisecond from_second from_unixtime get_format hour
        hour_ceil hour_floor hour_microsecond hour_minute hour_second hours_add hours_diff hours_sub last_day localtime
        localtimestamp makedate maketime microsecond microsecond_timestamp microseconds_add microseconds_diff
        microseconds_sub millisecond_timestamp milliseconds_add milliseconds_diff milliseconds_sub minute minute_ceil
        minute_floor minute_microsecond minute_second minutes_add minutes_diff minutes_sub month month_ceil month_floor
        monthname months_add months_between months_diff months_sub nanosecond nanoseconds_add nanoseconds_diff
        nanoseconds_sub next_day now period_add period_diff previous_day quarter quarter_ceil quarter_floor quarters_add
        quarters_diff quarters_sub sec_to_time second second_ceil second_floor second_microsecond second_timestamp
        seconds_add seconds_diff seconds_sub str_to_date sub_time subdate time time_format time_to_sec timediff
        timestamp to_date to_datev2 to_days to_iso8601 to_monday to_seconds unix_timestamp utc_date utc_time
        utc_timestamp week week_ceil week_floor weekday weekofyear weeks_add weeks_diff weeks_sub year year_ceil
        year_floor year_month year_of_week years_add years_diff years_sub yearweek yow
    """,
    "Conditions": """
        assert_true coalesce default field greatest grouping grouping_id if ifnull ignore isnotnull isnull least
        non_nullable not_null_or_empty null_or_empty nullable nullif nvl
    """,
    "Hashes": """
        crc32 md5 md5sum murmur_hash3_32 murmur_hash3_64 murmur_hash3_64_v2 murmur_hash3_u64_v2 sha sha1 sha2 sm3 sm3sum
        xxhash3_64 xxhash_32 xxhash_64
    """,
    "Encryption": """
        aes_decrypt aes_encrypt password sm4_decrypt sm4_encrypt
    """,
    "IP addresses": """
        cut_ipv6 inet6_aton inet6_ntoa inet_aton inet_ntoa ipv4_cidr_to_range ipv4_num_to_string ipv4_string_to_num
        ipv4_string_to_num_or_default ipv4_string_to_num_or_null ipv4_to_ipv6 ipv6_cidr_to_range
        ipv6_from_uint128_string_or_null ipv6_num_to_string ipv6_string_to_num ipv6_string_to_num_or_default
        ipv6_string_to_num_or_null is_ip_address_in_range is_ipv4_compat is_ipv4_mapped is_ipv4_string is_ipv6_string
        to_ipv4 to_ipv4_or_default to_ipv4_or_null to_ipv6 to_ipv6_or_default to_ipv6_or_null
    """,
    "Session": """
        connection_id current_catalog current_user database last_query_id schema session_user sleep user version
    """,
    "Search": """
        esquery multi_match score search tokenize
    """,
    "Geometry": """
        st_angle st_angle_sphere st_area_square_km st_area_square_meters st_asbinary st_astext st_aswkt st_azimuth
        st_circle st_contains st_disjoint st_distance st_distance_sphere st_geometryfromtext st_geometryfromwkb
        st_geometrytype st_geomfromtext st_geomfromwkb st_intersects st_length st_linefromtext st_linestringfromtext
        st_point st_polyfromtext st_polygon st_polygonfromtext st_touches st_x st_y
    """,
    "Language models": """
        ai_agg ai_classify ai_extract ai_filter ai_fixgrammar ai_generate ai_mask ai_sentiment ai_similarity
        ai_summarize ai_translate embed
    """,
    "Arrays": """
        array array_append array_apply array_avg array_compact array_concat array_contains array_contains_all
        array_count array_cross_product array_cum_sum array_difference array_distinct array_enumerate
        array_enumerate_uniq array_except array_except_all array_exists array_filter array_first array_first_index
        array_flatten array_intersect array_join array_last array_last_index array_map array_match_all array_match_any
        array_max array_min array_popback array_popfront array_position array_product array_pushback array_pushfront
        array_range array_remove array_repeat array_reverse_sort array_reverse_split array_shuffle array_size
        array_slice array_sort array_sortby array_split array_sum array_union array_with_constant array_zip
        arrays_overlap cardinality cosine_distance cosine_similarity countequal element_at inner_product
        inner_product_approximate l1_distance l2_distance l2_distance_approximate sequence shuffle size
    """,
    "Maps and structs": """
        deduplicate_map map map_contains_entry map_contains_key map_contains_value map_entries map_from_arrays
        map_from_entries map_keys map_size map_values named_struct str_to_map struct struct_element
    """,
    "JSON": """
        get_json_bigint get_json_double get_json_int get_json_string json_array json_array_ignore_null json_contains
        json_exists_path json_extract json_extract_bigint json_extract_bool json_extract_double json_extract_int
        json_extract_isnull json_extract_largeint json_extract_no_quotes json_extract_string json_hash json_insert
        json_keys json_length json_object json_object_flatten json_parse json_parse_error_to_invalid
        json_parse_error_to_null json_parse_error_to_value json_quote json_remove json_replace json_search json_set
        json_type json_unquote json_valid jsonb_exists_path jsonb_extract jsonb_extract_bigint jsonb_extract_bool
        jsonb_extract_double jsonb_extract_int jsonb_extract_isnull jsonb_extract_largeint jsonb_extract_no_quotes
        jsonb_extract_string jsonb_keys jsonb_parse jsonb_parse_error_to_invalid jsonb_parse_error_to_null
        jsonb_parse_error_to_value jsonb_type jsonb_valid normalize_json_numbers_to_double parse_to_variant
        sort_json_object_keys strip_null_value to_json try_parse_to_variant variant_type
    """,
    "Bitmaps and sketches": """
        bitmap_and bitmap_and_count bitmap_and_not bitmap_and_not_count bitmap_andnot bitmap_andnot_count
        bitmap_contains bitmap_count bitmap_empty bitmap_from_array bitmap_from_base64 bitmap_from_string bitmap_has_all
        bitmap_has_any bitmap_hash bitmap_hash64 bitmap_max bitmap_min bitmap_not bitmap_or bitmap_or_count
        bitmap_remove bitmap_subset_in_range bitmap_subset_limit bitmap_to_array bitmap_to_base64 bitmap_to_string
        bitmap_xor bitmap_xor_count hll_cardinality hll_empty hll_from_base64 hll_hash hll_to_base64 quantile_percent
        quantile_state_empty sub_bitmap to_bitmap to_bitmap_with_check to_quantile_state
    """,
    "Aggregates": """
        any any_value approx_count_distinct approx_top_k approx_top_sum array_agg avg avg_weighted bitmap_agg
        bitmap_intersect bitmap_union bitmap_union_count bitmap_union_int bool_and bool_or bool_xor booland_agg
        boolor_agg boolxor_agg collect_list collect_set corr corr_welford count count_by_enum covar covar_pop covar_samp
        datasketches_hll_estimate datasketches_hll_union_agg ds_hll_estimate group_array group_array_intersect
        group_array_union group_bit_and group_bit_or group_bit_xor group_bitmap_xor group_concat group_uniq_array hist
        histogram hll_raw_agg hll_union hll_union_agg intersect_count kurt kurt_pop kurtosis linear_histogram map_agg
        max max_by median min min_by multi_distinct_count multi_distinct_group_concat multi_distinct_sum
        multi_distinct_sum0 ndv orthogonal_bitmap_expr_calculate orthogonal_bitmap_expr_calculate_count
        orthogonal_bitmap_intersect orthogonal_bitmap_intersect_count orthogonal_bitmap_union_count percentile
        percentile_approx percentile_approx_weighted percentile_array percentile_cont percentile_reservoir
        quantile_union regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy
        retention sem sequence_count sequence_match skew skew_pop skewness std stddev stddev_pop stddev_samp sum sum0
        topn topn_array topn_weighted var_pop var_samp variance variance_pop variance_samp window_funnel
    """,
    "Windows": """
        cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number
    """,
    "Lateral views": """
        explode explode_bitmap explode_bitmap_outer explode_json_array_double explode_json_array_double_outer
        explode_json_array_int explode_json_array_int_outer explode_json_array_json explode_json_array_json_outer
        explode_json_array_string explode_json_array_string_outer explode_json_object explode_json_object_outer
        explode_map explode_map_outer explode_numbers explode_numbers_outer explode_outer explode_split
        explode_split_outer explode_variant_array explode_variant_array_outer posexplode posexplode_outer
    """,
}
_NAMES = frozenset(name for names in FAMILIES.values() for name in names.split())
_AGGREGATES = frozenset(FAMILIES["Aggregates"].split())
_COMBINATORS = ("state", "merge", "union", "foreach")


def is_doris_name(name: str) -> bool:
    """Doris also makes functions of each aggregate, such as sum_state."""
    aggregate, _, combinator = name.rpartition("_")
    return name in _NAMES or (aggregate in _AGGREGATES and combinator in _COMBINATORS)
