//! Who may call the server.
//!
//! Any web page can make its visitor's browser send a request to loopback, and can have its own name resolve
//! to it. So a request from another site is refused before it does any work, and so is one for a strange name.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::error::{ApiError, Result};
use crate::page;
use crate::settings::Settings;

/// Which of the server's API keys a request came with. The guard adds it to the request's extensions.
/// Without keys, all requests count as having the first.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct KeyIndex(pub usize);

pub struct Guard {
    api_keys: Vec<String>,
    origins: Vec<String>,
    /// None allows any name: a key, or an address that others can reach, leaves nothing to protect this way.
    hosts: Option<Vec<String>>,
}

impl Guard {
    pub fn new(Settings { api_keys, origins, hosts, .. }: &Settings, address: IpAddr) -> Self {
        let hosts = (address.is_loopback() && api_keys.is_empty()).then(|| hosts.clone());
        Self { api_keys: api_keys.clone(), origins: origins.clone(), hosts }
    }

    pub fn protect(self, routes: Router) -> Router {
        let guard = Arc::new(self);
        let routes = routes.layer(middleware::from_fn_with_state(Arc::clone(&guard), admit));
        if guard.origins.is_empty() {
            return routes;
        }
        let allowed =
            AllowOrigin::predicate(move |origin, _| origin.to_str().is_ok_and(|it| guard.invites(it)));
        let cors = CorsLayer::new().allow_methods(Any).allow_headers(AllowHeaders::mirror_request());
        routes.layer(cors.allow_origin(allowed))
    }

    fn invites(&self, origin: &str) -> bool {
        // As in llama-server, the origin `localhost` stands for pages on any of this machine's ports.
        let is_local = origin
            .parse::<Uri>()
            .is_ok_and(|it| matches!(it.host(), Some("localhost" | "127.0.0.1" | "[::1]")));
        self.origins.iter().any(|known| {
            known == "*"
                || known == "localhost" && is_local
                || known.trim_end_matches('/').eq_ignore_ascii_case(origin)
        })
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        let host = text(headers, header::HOST.as_str());
        if let Some(origin) = text(headers, header::ORIGIN.as_str())
            && origin.split_once("://").is_none_or(|(_, site)| Some(site) != host)
            && !self.invites(origin)
        {
            return forbidden(format!("pages from {origin} may not call this server: see --allow-origin"));
        }
        match (&self.hosts, host) {
            (Some(known), Some(host)) if !is_known(host, known) => {
                forbidden(format!("this server does not answer to the name {host}: see --allow-host"))
            }
            _ => Ok(()),
        }
    }

    /// Returns None if the server has no keys.
    fn check_key(&self, headers: &HeaderMap) -> Result<Option<KeyIndex>> {
        if self.api_keys.is_empty() {
            return Ok(None);
        }
        let bearer = text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let find =
            |given: &str| self.api_keys.iter().position(|key| key.as_bytes().ct_eq(given.as_bytes()).into());
        match bearer.into_iter().chain(text(headers, "x-api-key")).find_map(find) {
            Some(index) => Ok(Some(KeyIndex(index))),
            None => Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong")),
        }
    }
}

async fn admit(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Result<Response> {
    guard.check_site(request.headers())?;
    let path = request.uri().path();
    if !matches!(path, "/health" | "/v1/health")
        && !page::has(path)
        && let Some(key) = guard.check_key(request.headers())?
    {
        request.extensions_mut().insert(key);
    }
    Ok(next.run(request).await)
}

/// A header that is not text matches nothing.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn is_known(host: &str, known: &[String]) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || name.rsplit('.').next() == Some("localhost")
        || known.iter().any(|known| known.eq_ignore_ascii_case(&name))
}
