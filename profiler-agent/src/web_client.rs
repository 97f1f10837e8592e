//! How the agent makes HTTP requests.

use std::sync::Arc;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// A client that trusts the machine's certificate authorities, or those of `SSL_CERT_FILE`.
pub fn builder() -> ConfigBuilder<AgentScope> {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but needs only a C compiler"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("profiler-agent/", env!("CARGO_PKG_VERSION")))
}
