//! The chat page, which is part of the program and loads nothing from elsewhere.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html", include_str!("index.html")),
    ("/style.css", "text/css", include_str!("style.css")),
    ("/chat.js", "text/javascript", include_str!("chat.js")),
    ("/markdown.js", "text/javascript", include_str!("markdown.js")),
];

/// Even if a model's text did become markup, it could run nothing and send nothing away.
const POLICY: &str =
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn has(path: &str) -> bool {
    FILES.iter().any(|(known, ..)| *known == path)
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |routes, &(path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
            (header::CONTENT_SECURITY_POLICY, POLICY.into()),
            (header::CACHE_CONTROL, "no-cache".into()),
        ];
        routes.route(path, get((headers, content)))
    })
}
