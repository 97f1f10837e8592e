//! Durations and sizes, as people write them.

use std::time::Duration;

/// A duration with units, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    let duration = duration.ok_or("expected a duration such as 500ms, 10s or 2m")?;
    if duration.is_zero() {
        Err("it must be longer than zero".to_owned())
    } else {
        Ok(duration)
    }
}

/// A number of bytes, or of KiB, MiB, GiB or TiB as perf and Kubernetes take them.
pub fn bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(
        text.find(|digit: char| !digit.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit: Option<u64> = match unit.trim_start() {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        "t" | "tb" | "ti" | "tib" => Some(1 << 40),
        _ => None,
    };
    let size = unit.and_then(|unit| unit.checked_mul(digits.parse().ok()?));
    size.ok_or_else(|| "expected a size such as 8192, 8K or 2G".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_values_as_people_type_them() {
        assert_eq!(
            ["8192", "8k", "8 KiB"].map(bytes),
            [Ok(8192), Ok(8192), Ok(8192)]
        );
        assert_eq!(["2G", "2Gi"].map(bytes), [Ok(2 << 30), Ok(2 << 30)]);
        assert!(
            ["", "k", "-1", "8x", "99999999999999999M"]
                .into_iter()
                .all(|text| bytes(text).is_err())
        );
        assert!(
            ["90", "1m30s", "1.5m", "90.0"]
                .into_iter()
                .all(|text| duration(text) == Ok(Duration::from_secs(90)))
        );
        assert!(
            ["0", "-1", "soon", "inf"]
                .into_iter()
                .all(|text| duration(text).is_err())
        );
    }
}
