//! The text of rules, and what is said of names that are missing.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::*;

fn name(file: Option<&str>, function: &str) -> Name {
    Name {
        file: file.map(str::to_owned),
        function: function.to_owned(),
    }
}

const NAMES: [&str; 14] = [
    "f",
    "handle_request",
    "ns::Type<int>::operator>(x)",
    "a::operator>",
    "a::operator>=",
    "a::operator>>",
    "a::T<3>",
    "log(char const*, ...)",
    "name[abi:cxx11]",
    "main.(*Server).handle",
    "example.com/a/b.F[...]",
    "syscall::open",
    "memcpy@GLIBC_2.2.5",
    "_ZN41_$LT$a..B$u20$as$u20$core..fmt..Debug$GT$1fE",
];

#[test]
fn rules_mean_what_they_say() {
    for (text, function, micros) in [
        ("handle_request > 2ms", "handle_request", 2000),
        (
            "a::T<int>::operator>(x) > 1.5 ms",
            "a::T<int>::operator>(x)",
            1500,
        ),
        ("main.(*Server).handle>500us", "main.(*Server).handle", 500),
        (" f >= 500\u{b5}s\n", "f", 500),
        ("f>.5s", "f", 500_000),
        ("f > 1m 1s", "f", 61_000_000),
    ] {
        let expected = Rule {
            subject: Subject::Function(name(None, function)),
            threshold: Duration::from_micros(micros),
        };
        assert_eq!(text.parse::<Rule>().unwrap(), expected);
        assert_eq!(expected.name(), function);
    }
    let expected = Subject::Syscall {
        name: "fsync".into(),
        number: libc::SYS_fsync as u32,
    };
    assert_eq!(
        "syscall:fsync > 10ms".parse::<Rule>().unwrap().subject,
        expected
    );
}

#[test]
fn errors_name_the_cause() {
    for (text, cause) in [
        ("f", "ends in `>` and a time"),
        ("f < 2ms", "ends in `>` and a time"),
        ("a::T<int>::f", "ends in `>` and a time"),
        ("f > 2", "not a time with a unit"),
        ("f > 500years", "too long"),
        ("> 2ms", "a name is missing"),
        ("libc.so.6: > 2ms", "a name is missing"),
        ("a.. > 2ms", "a name is missing"),
        ("a..b..c > 2ms", "two points"),
        ("a@1..b > 2ms", "both points"),
        ("a@0..b@0 > 2ms", "count from 1"),
        ("a@1 > 2ms", "points of a pair"),
        ("usdt:a:b > 2ms", "name two"),
        ("usdt:a..usdt:b > 2ms", "a provider and a name"),
        ("syscall:fsinc > 2ms", "did you mean fsync"),
        ("syscall:exit > 2ms", "never returns"),
        ("syscall:read..f > 2ms", "by itself"),
        ("a: :b > 2ms", "stray"),
        ("a\nb > 2ms", "one line"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn any_rule_comes_back_from_its_text() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..5000 {
        let files = [None, None, Some("libstdc++.so.6"), Some("/opt/my app/../a")];
        let [first, second] =
            [(); 2].map(|()| name(random.choice(files).unwrap(), random.choice(NAMES).unwrap()));
        let (is_pair, has_argument) = (random.bool(), random.bool());
        let mut point = |name| Point {
            target: match random.bool() {
                true => Target::Function(name),
                false => Target::Usdt {
                    provider: "app".into(),
                    name: "gc-start".into(),
                },
            },
            argument: has_argument.then(|| random.u8(1..=12)),
        };
        let subject = match is_pair {
            true => Subject::Pair {
                begin: point(first),
                end: point(second),
            },
            false => Subject::Function(first),
        };
        let threshold = Duration::from_nanos(random.u64(..1 << 50) >> random.u32(..50));
        let rule = Rule { subject, threshold };
        let text = rule.to_string();
        assert_eq!(text.parse::<Rule>().ok(), Some(rule), "{text}");
    }
}

#[test]
fn any_text_is_refused_or_keeps_its_meaning() {
    let pieces = [
        "f", "é", ".", "..", ":", "::", "@", "1", ">", "=", " ", "<", "(", "/", "usdt:",
        "syscall:", "read",
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..50_000 {
        let len = random.usize(..7);
        let text: String = (0..len).map(|_| random.choice(pieces).unwrap()).collect();
        if let Ok(rule) = format!("{text}>1ms").parse::<Rule>() {
            assert_eq!(rule.to_string().parse::<Rule>().ok(), Some(rule), "{text}");
            accepted += 1;
        }
        pattern::Pattern::new(&text).matches(b"_ZN1f4readEv.part.0", b"");
    }
    assert!(accepted > 10_000, "{accepted}");
}

#[test]
fn a_file_is_named_as_its_links_are() {
    let path = Path::new("/usr/lib/x86_64-linux-gnu/libssl.so.3.0.2");
    for (file, expected) in [
        ("libssl", true),
        ("libssl.so.3", true),
        ("/lib/x86_64-linux-gnu/libssl.so.3", true),
        ("./libssl.so", true),
        ("libss", false),
        ("libssl.so.1", false),
        ("/opt/libssl.so.3", false),
    ] {
        assert_eq!(name(Some(file), "f").admits(path), expected, "{file}");
    }
}

#[test]
fn a_missing_name_is_explained() {
    let near = ["app::handle_request", "fread", "handle_requests"].map(String::from);
    for (rule, file, expected) in [
        (
            "handle_request",
            "app",
            "mean `app::handle_request`, `handle_requests`?",
        ),
        ("serve", "app", "inlined"),
        ("libsl.so.3:f", "libssl.so.3", "mean `libssl.so.3`"),
        (
            "com.example.Server.handle",
            "libjvm.so",
            "a Java function cannot",
        ),
        (
            "freed",
            "libjvm.so",
            "no function `freed`; did you mean `fread`",
        ),
        ("views.index", "python3.11", "a Python function cannot"),
        (
            "app.py:index",
            "libpython3.13.so.1.0",
            "a Python function cannot",
        ),
        ("usdt:a:b..usdt:a:b", "app", "no probe `usdt:a:b`"),
    ] {
        let rule = format!("{rule} > 1ms").parse().unwrap();
        let error = explain_missing(&rule, &near, &[PathBuf::from("/usr").join(file)]);
        assert!(error.to_string().contains(expected), "{error}");
    }
}
