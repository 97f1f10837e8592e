//! Downloads files by build ID from the servers in `DEBUGINFOD_URLS`. The variables and the layout of
//! the cache are those of elfutils (debuginfod-client-config(7)), so other tools share the files.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::debug::DebugFile;
use super::{Root, hex};

/// What a server calls a separate debug file.
pub(super) const DEBUG_FILE: &str = "debuginfo";
/// What it calls the file of code itself.
pub(super) const EXECUTABLE: &str = "executable";

/// For this long, a file that no server had is not asked for again, nor is a server that did not answer.
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// At most this many files wait to be downloaded in the background.
const QUEUE: usize = 256;
/// At most this many failures are remembered.
const MAX_FAILURES: usize = 4096;

static CLIENT: LazyLock<Option<Client>> = LazyLock::new(Client::from_environment);
static BACKGROUND: OnceLock<mpsc::SyncSender<Box<[u8]>>> = OnceLock::new();
static ARRIVALS: AtomicU64 = AtomicU64::new(0);

struct Client {
    servers: Vec<String>,
    cache: PathBuf,
    max_bytes: u64,
    http: ureq::Agent,
    /// When each server or URL last failed.
    failures: Mutex<HashMap<String, Instant>>,
}

/// Whether there are servers to ask.
pub fn is_enabled() -> bool {
    CLIENT.is_some()
}

/// From now on, a thread downloads the debug files of stripped code that is sampled.
pub fn start_background() -> io::Result<()> {
    let (requests, received) = mpsc::sync_channel(QUEUE);
    if is_enabled() && BACKGROUND.set(requests).is_ok() {
        let thread = std::thread::Builder::new().name("debuginfod".into());
        thread.spawn(|| {
            received
                .into_iter()
                .for_each(|id| _ = fetch(&id, DEBUG_FILE))
        })?;
    }
    Ok(())
}

/// Asks for a debug file without waiting, if [`start_background`] was called.
pub(super) fn request(build_id: &[u8]) {
    if let Some(Err(_)) = BACKGROUND
        .get()
        .map(|queue| queue.try_send(build_id.into()))
    {
        log::debug!(
            "too many downloads are waiting for {} to join",
            hex(build_id)
        );
    }
}

/// How many files have been fetched.
pub(super) fn arrivals() -> u64 {
    ARRIVALS.load(Ordering::Acquire)
}

/// A file that was downloaded before.
pub(super) fn cached(build_id: &[u8], kind: &str) -> Option<DebugFile> {
    let client = CLIENT.as_ref().filter(|_| !build_id.is_empty())?;
    let path = client.cache.join(&*hex(build_id)).join(kind);
    DebugFile::of_build(Root::default().open(&path)?, build_id)
}

/// A file from the cache, or else from the first server that has it.
pub(super) fn fetch(build_id: &[u8], kind: &str) -> Option<DebugFile> {
    let client = CLIENT
        .as_ref()
        .filter(|_| (1..=64).contains(&build_id.len()))?;
    let mut servers = client.servers.iter();
    cached(build_id, kind)
        .or_else(|| servers.find_map(|server| client.ask(server, build_id, kind)))
        .inspect(|_| _ = ARRIVALS.fetch_add(1, Ordering::Release))
}

impl Client {
    fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var(name).ok().filter(|text| !text.is_empty());
        let limit = |name, default| {
            let number = variable(name).and_then(|text| text.parse::<u64>().ok());
            number.filter(|&number| number != 0).unwrap_or(default)
        };
        let seconds = |name, default| Some(Duration::from_secs(limit(name, default).min(1 << 24)));
        let servers = variable("DEBUGINFOD_URLS")?;
        // Other words, such as `ima:enforcing`, are settings for elfutils.
        let servers = servers
            .split_whitespace()
            .filter(|url| url.starts_with("http"));
        let cache = variable("DEBUGINFOD_CACHE_PATH")
            .map(PathBuf::from)
            .or_else(|| {
                let home = || Some(std::env::home_dir()?.join(".cache"));
                let caches = variable("XDG_CACHE_HOME")
                    .map(PathBuf::from)
                    .or_else(home)?;
                Some(caches.join("debuginfod_client"))
            });
        let Some(cache) = cache else {
            log::warn!("debuginfod has no folder for its cache: set DEBUGINFOD_CACHE_PATH");
            return None;
        };
        let patience = seconds("DEBUGINFOD_TIMEOUT", 30);
        let config = crate::web_client::builder()
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_recv_response(patience)
            .timeout_global(seconds("DEBUGINFOD_MAXTIME", 300));
        Some(Self {
            servers: servers
                .map(|url| url.trim_end_matches('/').into())
                .collect(),
            cache,
            max_bytes: limit("DEBUGINFOD_MAXSIZE", 2 << 30),
            http: config.build().into(),
            failures: Mutex::default(),
        })
    }

    fn ask(&self, server: &str, build_id: &[u8], kind: &str) -> Option<DebugFile> {
        let url = format!("{server}/buildid/{}/{kind}", hex(build_id));
        let has_failed = |key: &str| {
            let failures = self.failures.lock();
            failures.is_ok_and(|all| all.get(key).is_some_and(|at| at.elapsed() < RETRY_AFTER))
        };
        if has_failed(server) || has_failed(&url) {
            return None;
        }
        let (culprit, error) = match self.http.get(&url).call() {
            Ok(response) => match self.store(response.into_body(), build_id, kind) {
                Ok(file) => return Some(file),
                Err(error) => (&*url, Some(error)),
            },
            Err(ureq::Error::StatusCode(404)) => (&*url, None),
            Err(error @ ureq::Error::StatusCode(_)) => (&*url, Some(error.into())),
            Err(error) => (server, Some(error.into())),
        };
        if let Some(error) = error {
            // A URL may hold a password.
            let place = culprit.rsplit('@').next().unwrap_or_default();
            log::warn!("cannot download from {place}: {error:#}");
        }
        let mut failures = self.failures.lock().ok()?;
        if failures.len() >= MAX_FAILURES {
            failures.clear();
        }
        failures.insert(culprit.into(), Instant::now());
        None
    }

    /// Nothing appears in the cache until it is whole and has the right build ID.
    fn store(&self, body: ureq::Body, build_id: &[u8], kind: &str) -> Result<DebugFile> {
        let folder = self.cache.join(&*hex(build_id));
        let mut copy = std::fs::create_dir_all(&folder)
            .and_then(|()| tempfile::NamedTempFile::new_in(&folder))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        let mut bytes = body.content_length().unwrap_or(0);
        if bytes <= self.max_bytes {
            let mut body = body.into_reader().take(self.max_bytes.saturating_add(1));
            bytes = io::copy(&mut body, &mut copy)?;
        }
        ensure!(
            bytes <= self.max_bytes,
            "it is larger than DEBUGINFOD_MAXSIZE, which is {}",
            self.max_bytes
        );
        let file = DebugFile::of_build(File::open(&copy)?, build_id);
        let file = file.context("it is not an ELF file with that build ID")?;
        copy.persist(folder.join(kind))?;
        Ok(file)
    }
}
