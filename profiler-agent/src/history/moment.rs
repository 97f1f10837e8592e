//! `--since` and `--until`, as people type them.

use anyhow::{Context, Result, ensure};
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, Zoned};

use super::{Millis, Period};
use crate::text::printable;

/// A number from this on is seconds since 1970. A smaller one is seconds ago.
const UNIX_TIMES: f64 = 1e9;

/// The range between two times. Without `until`, or if that is yet to come, it ends `now`.
pub fn range(since: &str, until: Option<&str>, now: &Zoned) -> Result<Period> {
    let present = now.timestamp().as_millisecond();
    let parse = |name, text: &str| {
        moment(text.trim(), now).with_context(|| {
            format!(
                "{name} {}: expected a duration such as 15m, a time such as 03:12 or '2027-01-04 03:12', or RFC 3339",
                printable(text.as_bytes())
            )
        })
    };
    let start = parse("since", since)?;
    let mut end = until.map_or(Ok(present), |until| parse("until", until))?;
    // At 03:15, "from 03:12 until 03:20" does not mean yesterday's 03:20.
    let is_later_today = |until: &str| time_of_day(until.trim()).is_some_and(|at| at > now.time());
    if end <= start && until.is_some_and(is_later_today) {
        end = present;
    }
    ensure!(start < present, "the range starts in the future");
    ensure!(start < end, "the range ends before it starts");
    Ok(Period {
        start: start.max(0),
        end: end.min(present),
    })
}

fn moment(text: &str, now: &Zoned) -> Option<Millis> {
    let present = now.timestamp().as_millisecond();
    let ago = text.trim_start_matches('-').trim_end_matches(" ago");
    if text.eq_ignore_ascii_case("now") {
        Some(present)
    } else if let Ok(seconds) = ago.trim_start_matches('@').parse::<f64>() {
        let millis = (0.0..1e11)
            .contains(&seconds)
            .then_some(seconds * 1e3)?
            .round() as Millis;
        Some(if seconds < UNIX_TIMES {
            present - millis
        } else {
            millis
        })
    } else if let Ok(duration) = humantime::parse_duration(ago) {
        Some(present - Millis::try_from(duration.as_millis()).ok()?)
    } else if let Some(time) = time_of_day(text) {
        // On the night that summer time ends, it may have been that time twice.
        let days = [now.date().yesterday().ok()?, now.date()];
        let candidates = days.into_iter().flat_map(|day| {
            let ambiguous = (now.time_zone()).to_ambiguous_timestamp(day.to_datetime(time));
            [ambiguous.compatible(), ambiguous.later()]
        });
        let times = candidates.flatten().map(|time| time.as_millisecond());
        times.filter(|&time| time <= present).max()
    } else if let Ok(time) = text.parse::<Timestamp>() {
        Some(time.as_millisecond())
    } else {
        let local = text.parse::<DateTime>().ok()?;
        Some(now.time_zone().to_timestamp(local).ok()?.as_millisecond())
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    let mut formats = ["%H:%M", "%H:%M:%S%.f"].into_iter();
    formats.find_map(|format| Time::strptime(format, text).ok())
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    fn at(time: &str) -> Zoned {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        time.parse::<Timestamp>().unwrap().to_zoned(berlin)
    }

    #[test]
    fn takes_times_as_people_type_them() {
        let now = at("2027-01-04T02:15:00Z");
        let ago = |since, until| {
            let period = range(since, until, &now).map_err(|error| error.to_string())?;
            let now = now.timestamp().as_millisecond();
            Ok::<_, String>([period.start, period.end].map(|time| (now - time) / 1000))
        };
        let unix = (now.timestamp().as_second() - 180).to_string();
        for text in [
            "3m",
            "180",
            " 3 min ago",
            "-3m",
            "03:12",
            "3:12",
            "03:12:00",
            "2027-01-04 03:12",
            "2027-01-04T02:12:00Z",
            "2027-01-04 04:12:00+02:00",
            &unix,
        ] {
            assert_eq!(ago(text, Some("now")), Ok([180, 0]), "{text}");
        }
        assert_eq!(ago("03:16", None), Ok([86_340, 0]));
        assert_eq!(ago("23:15", Some("00:15")), Ok([4 * 3600, 3 * 3600]));
        assert_eq!(ago("03:12", Some("03:20")), Ok([180, 0]));
        assert_eq!(ago("2027-01-04", Some("5m")), Ok([11_700, 300]));
        for (since, until, cause) in [
            ("03:12", Some("03:10"), "ends before"),
            ("5m", Some("15m"), "ends before"),
            ("2028-01-01", None, "future"),
            ("25:00", None, "expected"),
            ("nan", None, "expected"),
            ("", None, "expected"),
        ] {
            assert!(ago(since, until).unwrap_err().contains(cause), "{since}");
        }
    }

    #[test]
    fn a_time_that_came_twice_is_the_later() {
        for (now, minutes) in [("2027-10-31T00:45:00Z", 15), ("2027-10-31T01:40:00Z", 10)] {
            let period = range("02:30", None, &at(now)).unwrap();
            assert_eq!(period.length(), minutes * 60_000);
        }
    }
}
