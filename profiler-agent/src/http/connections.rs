//! Accepts connections, and bounds their number and their life.

use std::convert::Infallible;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Access;

/// A connection beyond this closes the oldest that is not at work for a holder of the token. So idle
/// ones can neither lock a scraper out nor use up the descriptors that profiling needs.
const MAX_CONNECTIONS: usize = 48;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// For the TLS handshake and the head of the first request.
const FIRST_REQUEST: Duration = Duration::from_secs(10);

enum Peer {
    Remote(SocketAddr),
    Local(Option<tokio::net::unix::UCred>),
}

/// What a request knows of its connection: every request has an `Arc` of this as an extension. It is
/// shown as its peer.
pub struct Connection {
    peer: Peer,
    deadline: watch::Sender<Option<Instant>>,
    /// Its place among the protected requests, which it keeps until the response has been sent.
    place: OnceLock<OwnedSemaphorePermit>,
}

impl Connection {
    /// Lets it live until the client closes it.
    pub fn keep_open(&self) {
        self.deadline.send_replace(None);
    }

    /// Closes it after `time`, unless this is called again or it is to be kept open.
    pub(super) fn allow(&self, time: Duration) {
        self.deadline
            .send_modify(|deadline| *deadline = deadline.map(|_| Instant::now() + time));
    }

    pub(super) fn hold(&self, place: OwnedSemaphorePermit) {
        let _ = self.place.set(place);
    }

    /// The client's address, unless it came through the socket.
    pub(super) fn address(&self) -> Option<IpAddr> {
        match self.peer {
            Peer::Remote(address) => Some(address.ip()),
            Peer::Local(_) => None,
        }
    }

    async fn expires(&self) {
        let mut deadlines = self.deadline.subscribe();
        loop {
            let deadline = *deadlines.borrow_and_update();
            tokio::select! {
                _ = deadlines.changed() => {}
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => return,
            }
        }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.peer {
            Peer::Remote(address) => address.fmt(out),
            Peer::Local(None) => write!(out, "socket"),
            Peer::Local(Some(user)) => {
                write!(out, "uid:{},pid:{}", user.uid(), user.pid().unwrap_or(0))
            }
        }
    }
}

/// The connections of one listener, oldest first. They end with it.
struct Pool {
    router: Router,
    open: Vec<(Weak<Connection>, JoinHandle<()>)>,
}

impl Pool {
    fn new(router: Router) -> Self {
        let open = Vec::new();
        Self { router, open }
    }

    async fn add<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &mut self,
        peer: Peer,
        stream: impl Future<Output = std::io::Result<S>> + Send + 'static,
    ) {
        self.open.retain(|(_, task)| !task.is_finished());
        let is_at_work = |open: &Weak<Connection>| {
            open.upgrade()
                .is_some_and(|open| open.place.get().is_some())
        };
        if self.open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = (self.open.iter()).position(|(open, _)| !is_at_work(open))
        {
            let (_, task) = self.open.remove(oldest);
            task.abort();
            let _ = task.await;
        }
        let connection = Arc::new(Connection {
            peer,
            deadline: watch::Sender::new(Some(Instant::now() + FIRST_REQUEST)),
            place: OnceLock::new(),
        });
        let router = Router::new()
            .fallback_service(self.router.clone())
            .layer(Extension(Arc::clone(&connection)));
        let answer = async move {
            let stream = TokioIo::new(stream.await.ok()?);
            let mut http = http1::Builder::new();
            http.max_buf_size(MAX_REQUEST_BYTES);
            let served = http.serve_connection(stream, TowerToHyperService::new(router));
            served.await.ok()
        };
        let listed = Arc::downgrade(&connection);
        let task = tokio::spawn(async move {
            tokio::select! {
                _ = answer => {}
                () = connection.expires() => {}
            }
        });
        self.open.push((listed, task));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.open.iter().for_each(|(_, task)| task.abort());
    }
}

pub async fn serve_tcp(
    listener: TcpListener,
    router: Router,
    access: watch::Receiver<Access>,
) -> Infallible {
    let mut pool = Pool::new(router);
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            pause().await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (peer, tls) = (Peer::Remote(address), access.borrow().tls.clone());
        match tls {
            Some(tls) => pool.add(peer, tls.0.accept(stream)).await,
            None => pool.add(peer, async { Ok(stream) }).await,
        }
    }
}

pub async fn serve_socket(listener: UnixListener, router: Router) -> Infallible {
    let mut pool = Pool::new(router);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            pause().await;
            continue;
        };
        let peer = Peer::Local(stream.peer_cred().ok());
        pool.add(peer, async { Ok(stream) }).await;
    }
}

/// The peer gave up, or descriptors are short.
async fn pause() {
    tokio::time::sleep(Duration::from_millis(100)).await;
}
