//! The 22 queries of TPC-H, from the `tpchgen` crate, with the parameters of its validation run.

pub const NUMBERS: std::ops::RangeInclusive<i32> = 1..=22;

/// For each query, its parameters and the rows that it is limited to.
const VALIDATION: [(&str, Option<usize>); 22] = [
    ("90", None),
    ("15|BRASS|EUROPE", Some(100)),
    ("BUILDING|1995-03-15", Some(10)),
    ("1993-07-01", None),
    ("ASIA|1994-01-01", None),
    ("1994-01-01|0.06|24", None),
    ("FRANCE|GERMANY", None),
    ("BRAZIL|AMERICA|ECONOMY ANODIZED STEEL", None),
    ("green", None),
    ("1993-10-01", Some(20)),
    ("GERMANY|FRACTION", None),
    ("MAIL|SHIP|1994-01-01", None),
    ("special|requests", None),
    ("1995-09-01", None),
    ("1996-01-01", None),
    ("Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9", None),
    ("Brand#23|MED BOX", None),
    ("300", Some(100)),
    ("Brand#12|Brand#23|Brand#34|1|10|20", None),
    ("forest|1994-01-01|CANADA", None),
    ("SAUDI ARABIA", Some(100)),
    ("13|31|23|29|30|18|17", None),
];

/// One or more statements, of which one is the query.
pub fn sql(number: i32, scale: f64) -> String {
    let (parameters, limit) = VALIDATION[number as usize - 1];
    let parameters = parameters.replace("FRACTION", &format!("{:.10}", 0.0001 / scale));
    let template = tpchgen::q_and_a::queries::query(number).expect("there are 22");
    // DataFusion takes no precision after an interval, and would add 0.06 and 0.01 as floats.
    let mut sql = template
        .replace("day (3)", "day")
        .replace("revenue:s", "revenue")
        .replace(":2 - 0.01 and :2 + 0.01", "0.05 and 0.07");
    // From the last, so that `:1` does not take the start of `:10`.
    for (at, parameter) in parameters.split('|').enumerate().collect::<Vec<_>>().into_iter().rev() {
        sql = sql.replace(&format!(":{}", at + 1), parameter);
    }
    match limit {
        Some(rows) => format!("{} limit {rows}", sql.trim_end().trim_end_matches(';')),
        None => sql,
    }
}
