//! Makes one attempt at a request, and says what its outcome calls for.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ureq::http::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use ureq::http::{Response, StatusCode};

use super::headers::Headers;
use super::{Exporter, Protocol, otlp};
use crate::text::printable;

const PROTOBUF: &str = "application/x-protobuf";
/// The limit that OTLP recommends.
const MAX_RESPONSE_BYTES: u64 = 4 << 20;
const MAX_MESSAGE_CHARS: usize = 300;

/// An encoded request.
pub struct Request {
    pub query: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The size of the body once its HTTP encoding is undone.
    pub plain_size: usize,
    /// How many profiles it holds.
    pub profiles: u64,
}

/// What came of an attempt. The texts are fit for the log.
pub enum Outcome {
    /// The request must not be sent again. `note` is empty if all is well.
    Final { rejected: u64, note: String },
    /// It should be, and not before `after` if the receiver says so.
    Retry {
        after: Option<Duration>,
        note: String,
    },
}

pub struct Client {
    pub protocol: Protocol,
    pub url: String,
    http: ureq::Agent,
    headers_file: Option<PathBuf>,
    /// What the file held when it could last be read.
    headers: Mutex<Headers>,
}

impl Client {
    pub fn new(protocol: Protocol, exporter: &Exporter, timeout: Duration) -> Result<Self> {
        let path = match protocol {
            Protocol::Otlp => "/v1development/profiles",
            Protocol::Pyroscope => "/ingest",
        };
        let base = exporter.url.to_string();
        let base = base.trim_end_matches('/').trim_end_matches(path);
        let headers = exporter.headers_file.as_deref().map(Headers::read);
        let http = crate::web_client::builder()
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            // The headers are for this receiver alone.
            .max_redirects(0);
        Ok(Self {
            protocol,
            url: format!("{base}{path}"),
            http: http.build().into(),
            headers_file: exporter.headers_file.clone(),
            headers: Mutex::new(headers.transpose()?.unwrap_or_default()),
        })
    }

    pub fn send(&self, request: &Request) -> Outcome {
        let headers = self.headers();
        let query = request.query.iter().map(|(key, value)| (key, value));
        let mut post = self.http.post(&self.url).query_pairs(query);
        post = match self.protocol {
            Protocol::Otlp => post
                .header(CONTENT_TYPE, PROTOBUF)
                .header(CONTENT_ENCODING, "gzip"),
            Protocol::Pyroscope => post.header(CONTENT_TYPE, "application/octet-stream"),
        };
        for (name, value) in &headers.0 {
            post = post.header(name, value);
        }
        match post.send(&request.body[..]) {
            Ok(response) => self.judge(request, response, &headers),
            Err(error) => Outcome::Retry {
                after: None,
                note: loggable(&error.to_string(), &headers),
            },
        }
    }

    /// The file is read each time, because tokens are rotated.
    fn headers(&self) -> Headers {
        let read = self.headers_file.as_deref().map(Headers::read);
        let mut last = self.headers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Ok(headers)) = read {
            *last = headers;
        }
        last.clone()
    }

    fn judge(&self, request: &Request, response: Response<ureq::Body>, sent: &Headers) -> Outcome {
        let (head, mut body) = response.into_parts();
        let header = |name| head.headers.get(name)?.to_str().ok();
        let (status, is_otlp) = (head.status, self.protocol == Protocol::Otlp);
        let body = match body.with_config().limit(MAX_RESPONSE_BYTES).read_to_vec() {
            Err(ureq::Error::BodyExceedsLimit(_)) => {
                return Outcome::Final {
                    rejected: request.profiles,
                    note: format!("{status}, with a response of over 4 MiB"),
                };
            }
            // The status has come, and decides.
            body => body.unwrap_or_default(),
        };
        if status.is_success() {
            let partial = is_otlp.then(|| otlp::partial_success(&body));
            let (rejected, message) = partial.unwrap_or_default();
            let message = loggable(&message, sent);
            return Outcome::Final {
                rejected: rejected.min(request.profiles),
                note: match rejected {
                    0 => message,
                    _ => format!("it rejected {rejected} profiles: {message}"),
                },
            };
        }
        let message = if status.is_redirection() {
            "redirects are not followed, so give the final URL".to_owned()
        } else if header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with(PROTOBUF)) {
            loggable(&otlp::failure(&body).unwrap_or_default(), sent)
        } else {
            loggable(&String::from_utf8_lossy(&body), sent)
        };
        let note = format!("{status}: {message}");
        let note = note.trim_end_matches([':', ' ']).to_owned();
        if self.is_retryable(status) {
            let after = header(RETRY_AFTER).and_then(|text| retry_after(text, SystemTime::now()));
            Outcome::Retry { after, note }
        } else {
            let rejected = request.profiles;
            Outcome::Final { rejected, note }
        }
    }

    /// OTLP lists its codes. Pyroscope gives 408 for a body that it could not read in time.
    fn is_retryable(&self, status: StatusCode) -> bool {
        match self.protocol {
            Protocol::Otlp => matches!(status.as_u16(), 429 | 502..=504),
            Protocol::Pyroscope => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504),
        }
    }
}

fn loggable(message: &str, headers: &Headers) -> String {
    let message = headers.hide_in(message.trim());
    let start: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
    printable(start.as_bytes()).to_string()
}

/// Seconds, or a date.
fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(now)
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(784_111_770);
        let seconds = |text| retry_after(text, now).map(|pause| pause.as_secs());
        assert_eq!(seconds("120"), Some(120));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:49:37 GMT"), Some(7));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:00:00 GMT"), None);
        assert_eq!(seconds("-1"), None);
    }
}
