COPY (
    SELECT chr(97 + n % 5) AS c1, 1 + n / 5 % 5 AS c2, n % 241 - 120 AS c3, n % 60001 - 30000 AS c4,
        n * 2003 - 1000000000 AS c5, n * 9000000000007 - 4500000000000000000 AS c6, n % 251 AS c7,
        n % 65521 AS c8, n * 4001 AS c9, n * 9000000000011 AS c10, n % 1021 / 1024.0 AS c11,
        n / 1048576.0 AS c12, md5(CAST(n AS VARCHAR)) AS c13
    FROM (SELECT value * value * 7919 % 1000003 AS n FROM range(20, 120))
) TO '../../testing/data/csv/aggregate_test_100.csv';
COPY (
    SELECT value * 3 + value % 3 AS ts, value * 5 + value % 4 AS inc_col, 300 - value * 7 + value % 5 AS desc_col
    FROM range(100)
) TO '../core/tests/data/window_1.csv';
COPY (
    SELECT 1 AS a0, value / 50 AS a, value / 25 AS b, value AS c, value * value * 31 % 103 % 5 AS d FROM range(100)
) TO '../core/tests/data/window_2.csv';
COPY (
    SELECT value % 5 / 4.0 AS c1, value % 5 / 1024.0 AS c2, value % 5 % 2 = 0 AS c3 FROM range(15)
) TO '../core/tests/data/aggregate_simple.csv';
