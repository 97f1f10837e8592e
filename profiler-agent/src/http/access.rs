//! The credentials of the server, and those that it asks for.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::state::{Token, read_secret};

/// What a reload can change about the server.
pub struct Access {
    /// What opens the protected routes.
    pub token: Token,
    /// Whether `/metrics` needs it too.
    pub protects_metrics: bool,
    /// With this, TCP speaks nothing but TLS.
    pub tls: Option<Tls>,
}

impl Access {
    /// Takes the token as a bearer's, or as the password of any user: `go tool pprof` can send only
    /// what fits in a URL.
    pub(super) fn admits(&self, headers: &HeaderMap) -> bool {
        let offered = || {
            let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
            let (scheme, credentials) = value.split_once(' ')?;
            if scheme.eq_ignore_ascii_case("bearer") {
                return Some(credentials.trim().as_bytes().to_vec());
            }
            scheme.eq_ignore_ascii_case("basic").then_some(())?;
            let mut pair = BASE64_STANDARD.decode(credentials.trim()).ok()?;
            Some(pair.split_off(memchr::memchr(b':', &pair)? + 1))
        };
        offered().is_some_and(|offered| self.token.matches(&offered))
    }
}

/// A certificate and its key.
#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// Reads two PEM files, which may be the same one.
    pub fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let (certificate_name, key_name) = (certificate.display(), key.display());
        let text = std::fs::read(certificate)
            .with_context(|| format!("cannot read --tls-cert {certificate_name}"))?;
        let chain: Vec<_> = CertificateDer::pem_slice_iter(without_bom(&text))
            .collect::<Result<_, _>>()
            .unwrap_or_default();
        ensure!(
            !chain.is_empty(),
            "--tls-cert {certificate_name} holds no certificate in PEM"
        );
        let key =
            PrivateKeyDer::from_pem_slice(without_bom(&read_secret(key).context("--tls-key")?))
                .map_err(|_| {
                    anyhow!("--tls-key {key_name} holds no unencrypted private key in PEM")
                })?;
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but needs only a C compiler"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .with_context(|| format!("--tls-key {key_name} does not go with {certificate_name}"))?;
        Ok(Self(Arc::new(config).into()))
    }
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
